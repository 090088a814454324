//! Faults that a test injects into one process through environment variables.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::base::error::{Error, Result, require};

/// `SIMULATED_GPU_HANG` names an export that does its work and then never returns.
pub static HANGING_FUNCTION: LazyLock<Option<String>> =
    LazyLock::new(|| std::env::var("SIMULATED_GPU_HANG").ok());

/// Blocks for ever if `function` is the [`HANGING_FUNCTION`]. It first prints a line that a test can wait for.
pub fn hang_if_asked(function: &str) {
    if HANGING_FUNCTION.as_deref() == Some(function) {
        eprintln!("hanging in {function}");
        loop {
            std::thread::park();
        }
    }
}

/// Counts a request for pages. With `SIMULATED_GPU_FAIL_EVERY=N`, every Nth request runs out of memory.
pub fn fail_if_asked() -> Result {
    static EVERY: LazyLock<Option<u64>> =
        LazyLock::new(|| std::env::var("SIMULATED_GPU_FAIL_EVERY").ok()?.parse().ok());
    static REQUESTS: AtomicU64 = AtomicU64::new(1);
    let fails = EVERY.is_some_and(|every| REQUESTS.fetch_add(1, Ordering::Relaxed).is_multiple_of(every));
    require(!fails, Error::OutOfMemory)
}
