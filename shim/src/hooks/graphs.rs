//! Hooks for building, instantiating and destroying graphs. The hook that launches one is in `launch`.

use aliquot_share::Bytes;

use super::declare::{Real, hooks};
use super::pointer::Pointer;
use crate::base::driver::cuda::{self, AllocationNode, AnyNode, Graph, InstantiateParameters, Stream};
use crate::base::outcome::{Outcome, Stop};
use crate::ops::launch;
use crate::ops::memory::{code, graphs};

hooks! { CUDA:
    fn cuGraphAddMemAllocNode(node: usize, graph: Graph, after: usize, count: u64, parameters: Pointer<AllocationNode>) = |real| {
        let AllocationNode { pool, size, .. } = parameters.input()?;
        graphs::add_allocation(graph, pool.start, Bytes(size), || Ok(real.call_and_read(parameters)?.address))
    };

    fn cuGraphAddMemFreeNode(node: usize, graph: Graph, after: usize, count: u64, address: u64) =
        |real| graphs::add_free(graph, address, || real.call());

    fn cuGraphAddNode(node: usize, graph: Graph, after: usize, count: u64, parameters: Pointer<AnyNode>) =
        |real| add_node(real, graph, parameters);
    fn cuGraphAddNode_v2(node: usize, graph: Graph, after: usize, edges: usize, count: u64, parameters: Pointer<AnyNode>) =
        |real| add_node(real, graph, parameters);

    fn cuGraphInstantiate | cuGraphInstantiate_v2(
        executable: Pointer<Graph>, graph: Graph, failed_node: usize, log: usize, capacity: u64,
    ) = |real| graphs::instantiate(graph, false, || real.call_and_read(executable));

    fn cuGraphInstantiateWithFlags(executable: Pointer<Graph>, graph: Graph, flags: u64) =
        |real| graphs::instantiate(graph, false, || real.call_and_read(executable));

    fn cuGraphInstantiateWithParams | cuGraphInstantiateWithParams_ptsz(
        executable: Pointer<Graph>, graph: Graph, parameters: Pointer<InstantiateParameters>,
    ) = |real| {
        let uploads = parameters.input()?.start & cuda::INSTANTIATE_AND_UPLOAD != 0;
        graphs::instantiate(graph, uploads, || real.call_and_read(executable))
    };

    fn cuGraphUpload | cuGraphUpload_ptsz(executable: Graph, stream: Stream) =
        |real| graphs::upload(executable, || real.call());

    fn cuGraphExecUpdate(executable: Graph, graph: Graph, failed_node: usize, result: usize) =
        |real| graphs::update(executable, graph, || real.call());
    fn cuGraphExecUpdate_v2(executable: Graph, graph: Graph, result: usize) =
        |real| graphs::update(executable, graph, || real.call());

    fn cuGraphDestroy(graph: Graph) = |real| graphs::destroy(graph, || real.call());

    fn cuGraphExecDestroy(executable: Graph) = |real| {
        launch::forget_graph(executable)?;
        code::unload(|| graphs::destroy(executable, || real.call()))
    };
}

/// Handles the call that can add any kind of node. Only the kinds that concern memory matter to the shim.
fn add_node(real: Real, graph: Graph, parameters: Pointer<AnyNode>) -> Outcome {
    let node = parameters.input()?;
    match node.kind {
        cuda::ALLOCATION_NODE => {
            let AllocationNode { pool, size, .. } = node.as_allocation();
            let add = || Ok(real.call_and_read(parameters)?.as_allocation().address);
            graphs::add_allocation(graph, pool.start, Bytes(size), add)
        }
        cuda::FREE_NODE => graphs::add_free(graph, node.words[0], || real.call()),
        cuda::CHILD_NODE => graphs::add_child(graph, Graph(node.words[0] as usize), || real.call()),
        _ => Err(Stop::Bypass),
    }
}
