//! Two counters with which any thread can invalidate what all threads have cached, without a lock.
//!
//! The hot paths keep thread-local caches: the current context's account, which kernels are loaded, and a
//! budget of card time. A cache records a counter's value, and is valid only while that value stands.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

static EPOCH: AtomicU64 = AtomicU64::new(1);
static RECALLS: AtomicU64 = AtomicU64::new(1);

/// Invalidates every thread's caches and budget. Call it when the limits change, or when a driver handle may
/// have come to name something else.
pub fn invalidate_caches() {
    EPOCH.fetch_add(1, SeqCst);
    recall_budgets();
}

/// Returns the epoch, which changes whenever the caches are invalidated.
#[inline(always)]
pub fn current() -> u64 {
    EPOCH.load(SeqCst)
}

/// Ends every thread's budget, so that each thread asks the limiter before its next launch.
pub fn recall_budgets() {
    RECALLS.fetch_add(1, SeqCst);
}

/// Returns a count that changes whenever the budgets are recalled.
pub fn recalls() -> u64 {
    RECALLS.load(SeqCst)
}

/// Returns the same count as [`recalls`], but leaves the compiler free to reorder the hot path around it.
#[inline(always)]
pub fn recalls_relaxed() -> u64 {
    RECALLS.load(Relaxed)
}
