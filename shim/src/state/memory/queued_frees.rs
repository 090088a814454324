//! Tracks the frees that are still queued in a context's streams, so that a tenant that is short of memory can wait
//! for just those frees, and for a limited time.
//!
//! Waiting for the whole context could hang. Its work may depend on something that the waiting thread has yet to do,
//! such as launching a peer's half of a collective operation.

use std::collections::VecDeque;

use aliquot_share::time::{MICROSECOND, MILLISECOND, Nanos};

use crate::base::clock;
use crate::base::driver::cuda::{Fence, Stream};
use crate::base::lock::{Leaf, Mutex};
use crate::base::status::Status;

const TIMEOUT: Nanos = 250 * MILLISECOND;
const POLL_INTERVAL: Nanos = 100 * MICROSECOND;
/// A program may create any number of streams. Beyond this many, the oldest fence is reused.
const MAX_FENCES: usize = 64;

/// Holds a fence after the latest free in each stream, with the stream's identity, oldest first.
#[derive(Default)]
pub struct QueuedFrees(Mutex<Leaf, VecDeque<(u64, Fence)>>);

impl QueuedFrees {
    /// Places a fence after a free that has just been queued in `stream`.
    pub fn add(&self, stream: Stream) {
        let identity = stream.identity();
        let mut fences = self.0.lock();
        let own = fences.iter().rposition(|&(owner, _)| owner == identity);
        let oldest = (fences.len() == MAX_FENCES).then_some(0);
        let reused = own.or(oldest).and_then(|index| fences.remove(index)).map(|(_, fence)| fence);
        let create = || match stream.own_context() {
            Some(context) => context.while_current(Fence::create).flatten().ok(),
            None => Fence::create().ok(),
        };
        if let Some(fence) = reused.or_else(create) {
            // A fence that could not be recorded counts as reached, which only shortens the wait.
            let _ = fence.record(stream);
            fences.push_back((identity, fence));
        }
    }

    /// Waits a while for the frees, and returns whether they have all finished. The context must be current, and no
    /// capture may be open.
    pub fn wait(&self) -> bool {
        let deadline = clock::now() + TIMEOUT;
        loop {
            match self.finish_if_done() {
                Err(Status::CUDA_NOT_READY) if clock::now() < deadline => clock::sleep(POLL_INTERVAL),
                outcome => return outcome.is_ok(),
            }
        }
    }

    fn finish_if_done(&self) -> Result<(), Status> {
        // The lock keeps another thread from moving a fence between its query and its synchronisation.
        let outcome = self.0.lock().iter().map(|(_, fence)| fence.finish_if_reached()).reduce(Result::and);
        match outcome {
            // Without fences, the legacy default stream is the best substitute: it waits for all blocking streams.
            None | Some(Err(Status::CUDA_NOT_SUPPORTED)) => Stream::DEFAULT.finish_if_idle(),
            Some(outcome) => outcome,
        }
    }
}
