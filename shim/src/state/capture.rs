//! Tracks the streams that are being captured into graphs.
//!
//! Captures matter to the shim in two ways. A captured launch or allocation does not run, so it must not be charged
//! yet. Also, some of the shim's own queries would invalidate a capture, even if they came from another thread.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::context_id::ContextId;
use super::lock_order;
use crate::base::driver::cuda::{self, Stream};
use crate::base::epoch;
use crate::base::lock::RwLock;
use crate::base::outcome::Outcome;

struct Capture {
    /// The identity of the stream on which the capture began.
    origin: u64,
    context: ContextId,
}

/// Holds the process's open captures.
#[derive(Default)]
pub struct Captures {
    open: RwLock<lock_order::Captures, Vec<Capture>>,
    /// Lets a launch see that no capture is open, without taking the lock.
    any_open: AtomicBool,
}

impl Captures {
    /// Runs the call that begins a capture, and records the capture if the call succeeds.
    pub fn begin(&self, stream: Stream, context: ContextId, begin: impl FnOnce() -> Outcome) -> Outcome {
        let mut open = self.open.write();
        self.any_open.store(true, SeqCst);
        epoch::invalidate_caches();
        let outcome = begin();
        if outcome.is_ok() {
            open.push(Capture { origin: stream.identity(), context });
        }
        self.any_open.store(!open.is_empty(), SeqCst);
        outcome
    }

    /// Forgets the capture that began on `stream`, if there is one.
    pub fn close(&self, stream: Stream) {
        self.close_where(|capture| capture.origin == stream.identity());
    }

    /// Forgets the captures of a context that has been destroyed.
    pub fn close_all_of(&self, context: ContextId) {
        self.close_where(|capture| capture.context == context);
    }

    fn close_where(&self, is_closed: impl Fn(&Capture) -> bool) {
        if self.any_open() {
            let mut open = self.open.write();
            open.retain(|capture| !is_closed(capture));
            self.any_open.store(!open.is_empty(), SeqCst);
        }
    }

    pub fn any_open(&self) -> bool {
        self.any_open.load(SeqCst)
    }

    /// Returns whether work on this stream is captured. It asks the driver, because a stream can join a capture
    /// that began on another stream.
    pub fn includes(&self, stream: Stream) -> bool {
        let began_here = || self.open.read().iter().any(|capture| capture.origin == stream.identity());
        self.any_open() && stream.is_capturing().unwrap_or_else(|_| began_here())
    }

    /// Runs a call that is safe during a capture only in relaxed capture mode. If the driver does not support that
    /// mode and a capture is open, it skips the call and returns `None`.
    ///
    /// It takes no lock, so it can be used while an account is locked.
    pub fn relaxed<T>(&self, call: impl Fn() -> T) -> Option<T> {
        cuda::in_relaxed_capture_mode(&call).or_else(|| (!self.any_open()).then(call))
    }

    /// Runs `action` only if no capture is open, and keeps any capture from beginning meanwhile.
    pub fn unless_open<T>(&self, action: impl FnOnce() -> T) -> Option<T> {
        let open = self.open.read();
        open.is_empty().then(action)
    }
}
