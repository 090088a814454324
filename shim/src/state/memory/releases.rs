//! Counts the calls that are giving memory back right now.
//!
//! During such a call, the driver may already have freed memory that is still tracked. A recount that trusted the
//! driver's lower report would take the difference off the overhead, and the memory would be subtracted twice.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use crate::base::outcome::Outcome;

/// Holds the number of releases in progress, on all cards.
#[derive(Default)]
pub struct Releases(AtomicU32);

impl Releases {
    /// Runs a call that frees memory and, if it succeeds, runs `untrack` to remove that memory from the allocations.
    pub fn run<T, U>(&self, call: impl FnOnce() -> Outcome<T>, untrack: impl FnOnce(T) -> U) -> Outcome<U> {
        self.0.fetch_add(1, SeqCst);
        let outcome = call().map(untrack);
        self.0.fetch_sub(1, SeqCst);
        outcome
    }

    pub fn in_progress(&self) -> u32 {
        self.0.load(SeqCst)
    }
}
