//! Beginning, ending and asking about stream captures.

use aliquot_simulator::abi::Out;

use crate::base::error::{Error, Result, require};
use crate::base::handle::Handle;
use crate::base::thread::{CAPTURE_MODE, CAPTURE_MODE_GLOBAL, CAPTURE_MODE_RELAXED};
use crate::state::driver;

// These are the values of `CUstreamCaptureStatus`.
const STATUS_NONE: u32 = 0;
const STATUS_ACTIVE: u32 = 1;
const STATUS_INVALIDATED: u32 = 2;

fn begin(stream: Handle, mode: u32) -> Result {
    let mut driver = driver::lock()?;
    require(mode <= CAPTURE_MODE_RELAXED, Error::InvalidValue)?;
    let origin = driver.resolve_stream(stream)?;
    driver.begin_capture(origin, mode)
}

/// Returns a stream's capture status, and the ID of its capture.
fn status_of(stream: Handle) -> Result<(u32, u64)> {
    let mut driver = driver::lock()?;
    let stream = driver.resolve_stream(stream)?;
    let Some(position) = driver.capture_position(stream)? else { return Ok((STATUS_NONE, 0)) };
    let is_invalidated = driver.captures[&position.capture].is_invalidated;
    Ok((if is_invalidated { STATUS_INVALIDATED } else { STATUS_ACTIVE }, position.capture as u64))
}

/// Answers `cuStreamGetCaptureInfo`. The graph under construction is not modelled, so `details` are set to zero.
fn describe(stream: Handle, status: Out<u32>, id: Out<u64>, details: &[Out<usize>]) -> Result {
    let (found_status, found_id) = status_of(stream)?;
    status.set(found_status)?;
    // The caller may pass null for all other results.
    let _ = id.set(found_id);
    for detail in details {
        let _ = detail.set(0);
    }
    Ok(())
}

exports! {
    fn cuStreamBeginCapture @ 10000 | cuStreamBeginCapture_ptsz @ 10000 (stream: Handle) {
        begin(stream, CAPTURE_MODE_GLOBAL)
    }

    fn cuStreamBeginCapture_v2 @ 10010 | cuStreamBeginCapture_v2_ptsz @ 10010 (stream: Handle, mode: u32) {
        begin(stream, mode)
    }

    fn cuStreamEndCapture @ 10000 | cuStreamEndCapture_ptsz @ 10000 (stream: Handle, graph: Out<Handle>) {
        let mut driver = driver::lock()?;
        let stream = driver.resolve_stream(stream)?;
        graph.set(0)?;
        let captured = driver.end_capture(stream)?;
        Ok(graph.set(driver.add_graph(captured))?)
    }

    fn cuStreamIsCapturing @ 10000 | cuStreamIsCapturing_ptsz @ 10000 (stream: Handle, status: Out<u32>) {
        Ok(status.set(status_of(stream)?.0)?)
    }

    fn cuStreamGetCaptureInfo @ 10010 | cuStreamGetCaptureInfo_ptsz @ 10010
        (stream: Handle, status: Out<u32>, id: Out<u64>) {
        describe(stream, status, id, &[])
    }

    fn cuStreamGetCaptureInfo_v2 @ 11030 | cuStreamGetCaptureInfo_v2_ptsz @ 11030
        (stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<usize>, nodes: Out<usize>, count: Out<usize>) {
        describe(stream, status, id, &[graph, nodes, count])
    }

    fn cuStreamGetCaptureInfo_v3 @ 12030 | cuStreamGetCaptureInfo_v3_ptsz @ 12030 (
        stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<usize>, nodes: Out<usize>, edges: Out<usize>,
        count: Out<usize>
    ) {
        describe(stream, status, id, &[graph, nodes, edges, count])
    }

    fn cuThreadExchangeStreamCaptureMode @ 10010 (mode: Out<u32>) {
        require(mode.get()? <= CAPTURE_MODE_RELAXED, Error::InvalidValue)?;
        Ok(mode.set(CAPTURE_MODE.replace(mode.get()?))?)
    }
}
