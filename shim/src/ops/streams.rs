//! Follows streams as they are captured, waited for and destroyed. These calls take neither memory nor time, but
//! they change what `memory` and `compute` know.

use aliquot_share::limiter::Awaited;
use aliquot_share::time::SECOND;

use super::accounting::recount;
use super::memory::pools;
use super::startup::tenant;
use super::{compute, context, resize};
use crate::base::clock::{self, RateLimit};
use crate::base::driver::cuda::{Graph, Stream};
use crate::base::epoch;
use crate::base::outcome::Outcome;
use crate::state::memory::graphs::GraphKey;

/// Runs a call that begins a capture. `target` is the graph to capture into, if the program names one.
pub fn begin_capture(stream: Stream, target: Option<Graph>, begin: impl FnOnce() -> Outcome) -> Outcome {
    let tenant = tenant()?;
    tenant.captures.begin(stream, context::of_stream(tenant, stream)?.id, begin)?;
    if let Some(target) = target {
        let capture = GraphKey::capture_on(stream);
        tenant.handles.graphs.capture_targets.lock().insert(capture, target);
    }
    Ok(())
}

/// Runs a call that ends a capture, and moves the captured memory nodes to the resulting graph. The call returns that
/// graph, if the program asked for it.
pub fn end_capture(stream: Stream, end: impl FnOnce() -> Outcome<Option<Graph>>) -> Outcome {
    let tenant = tenant()?;
    let (graphs, capture) = (&tenant.handles.graphs, GraphKey::capture_on(stream));
    let outcome = end().map(|returned| {
        let target = graphs.capture_targets.lock().remove(&capture);
        match returned.or(target) {
            Some(graph) => graphs.move_nodes(capture, graph),
            None => drop(graphs.remove(capture)),
        }
    });
    // Some failures end the capture and others leave it open, so the driver is asked which it was.
    if outcome.is_ok() || stream.is_capturing() != Ok(true) {
        tenant.captures.close(stream);
    }
    outcome
}

/// Runs a call that destroys a stream, whose handle the driver may then reuse.
pub fn destroy(stream: Stream, destroy: impl FnOnce() -> Outcome) -> Outcome {
    let tenant = tenant()?;
    epoch::invalidate_caches();
    destroy().map(|()| tenant.captures.close(stream))
}

/// Runs a call that waits for the card. Afterwards pools may have shrunk, and kernels may have taken memory.
pub fn wait(awaited: Awaited, wait: impl FnOnce() -> Outcome) -> Outcome {
    static RECOUNT_TIMER: RateLimit = RateLimit::new(SECOND);
    let tenant = tenant()?;
    wait()?;
    pools::after_waiting(tenant);
    if RECOUNT_TIMER.allows(clock::now()) {
        tenant.accounts().for_each(recount::after_waiting);
        resize::start_watching(tenant);
    }
    compute::after_waiting(tenant, awaited);
    Ok(())
}
