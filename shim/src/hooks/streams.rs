//! Hooks for capturing streams into graphs, and for waiting for the card.

use aliquot_share::limiter::Awaited;

use super::declare::hooks;
use super::pointer::Pointer;
use crate::base::driver::cuda::{ContextHandle, Event, Graph, Stream};
use crate::ops::streams;

hooks! { CUDA:
    fn cuStreamBeginCapture | cuStreamBeginCapture_ptsz(stream: Stream) =
        |real| streams::begin_capture(real.resolve(stream), None, || real.call());
    fn cuStreamBeginCapture_v2 | cuStreamBeginCapture_v2_ptsz(stream: Stream, mode: u32) =
        |real| streams::begin_capture(real.resolve(stream), None, || real.call());
    fn cuStreamBeginCaptureToGraph | cuStreamBeginCaptureToGraph_ptsz(
        stream: Stream, graph: Graph, dependencies: usize, edges: usize, count: usize, mode: u32,
    ) = |real| streams::begin_capture(real.resolve(stream), Some(graph), || real.call());
    fn cuStreamBeginCaptureToCig | cuStreamBeginCaptureToCig_ptsz(stream: Stream, parameters: usize) =
        |real| streams::begin_capture(real.resolve(stream), None, || real.call());

    fn cuStreamEndCapture | cuStreamEndCapture_ptsz(stream: Stream, graph: Pointer<Graph>) =
        |real| streams::end_capture(real.resolve(stream), || real.call().map(|()| graph.get()));
    fn cuStreamEndCaptureToCig | cuStreamEndCaptureToCig_ptsz(stream: Stream) =
        |real| streams::end_capture(real.resolve(stream), || real.call().map(|()| None));

    fn cuStreamDestroy | cuStreamDestroy_v2(stream: Stream) = |real| streams::destroy(stream, || real.call());

    #[driver_first]
    fn cuCtxSynchronize() = |real| streams::wait(Awaited::Context, || real.call());
    #[driver_first]
    fn cuCtxSynchronize_v2(context: ContextHandle) = |real| streams::wait(Awaited::Context, || real.call());
    #[driver_first]
    fn cuStreamSynchronize | cuStreamSynchronize_ptsz(stream: Stream) =
        |real| streams::wait(Awaited::Stream, || real.call());
    #[driver_first]
    fn cuEventSynchronize(event: Event) = |real| streams::wait(Awaited::Event, || real.call());

    // Many programs wait only by copying a result back to the host.
    #[driver_first]
    fn cuMemcpyDtoH(to: usize, from: u32, bytes: u32) = |real| streams::wait(Awaited::Stream, || real.call());
    #[driver_first]
    fn cuMemcpyDtoH_v2 | cuMemcpyDtoH_v2_ptds(to: usize, from: u64, bytes: u64) =
        |real| streams::wait(Awaited::Stream, || real.call());
}
