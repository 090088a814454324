//! The monotonic clock, which is the same in all processes of a tenant, and ways to wait on it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use aliquot_share::time::{Nanos, SECOND};

/// Returns the time as a plain number. `Instant` reads the same clock, but cannot be stored in the ledger.
pub fn now() -> Nanos {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for writing.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as Nanos * SECOND + time.tv_nsec as Nanos
}

pub fn sleep(length: Nanos) {
    std::thread::sleep(std::time::Duration::from_nanos(length));
}

/// Waits without giving up the processor. Use it for waits so short that a sleep would end far too late.
pub fn spin(length: Nanos) {
    let until = now() + length;
    while now() < until {
        std::hint::spin_loop();
    }
}

/// Lets an action, such as logging a warning, happen at most once in each interval.
pub struct RateLimit {
    interval: Nanos,
    next: AtomicU64,
}

impl RateLimit {
    pub const fn new(interval: Nanos) -> Self {
        Self { interval, next: AtomicU64::new(0) }
    }

    /// Returns whether the action may happen at `now`, and if so starts a new interval.
    pub fn allows(&self, now: Nanos) -> bool {
        self.next.fetch_update(Relaxed, Relaxed, |next| (now >= next).then_some(now + self.interval)).is_ok()
    }
}
