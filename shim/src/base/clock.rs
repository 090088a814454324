//! The host's monotonic clock, which is the same in all processes on a card, and ways to wait on it.

use std::fs;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};

use aliquot_share::time::{Nanos, SECOND};

/// How far this process's time namespace is ahead of the host.
static NAMESPACE_OFFSET: AtomicI64 = AtomicI64::new(0);

/// Returns the time as a plain number. `Instant` reads the same clock, but cannot be stored in the ledger.
pub fn now() -> Nanos {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for writing.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    (time.tv_sec * SECOND as i64 + time.tv_nsec - NAMESPACE_OFFSET.load(Relaxed)) as Nanos
}

/// Makes [`now`] read the host's clock even in a time namespace, so that the instants in the ledger and on the board
/// mean the same to every process.
pub fn follow_host() {
    // The file describes the namespace of the process's children, which `unshare` may have made a new one.
    let [own, of_children] =
        ["time", "time_for_children"].map(|it| fs::read_link(format!("/proc/self/ns/{it}")).ok());
    if own == of_children
        && let Some(offset) =
            fs::read_to_string("/proc/self/timens_offsets").ok().and_then(|it| parse_offset(&it))
    {
        NAMESPACE_OFFSET.store(offset, Relaxed);
    }
}

/// Parses the first line, which is the monotonic clock's name, seconds and nanoseconds.
fn parse_offset(offsets: &str) -> Option<i64> {
    let mut numbers = offsets.split_whitespace().skip(1).map(|number| number.parse::<i64>().ok());
    numbers.next()??.checked_mul(SECOND as i64)?.checked_add(numbers.next()??)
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
        // An interval that ends far ahead began before `follow_host` set the clock back.
        let is_over = |next| now >= next || next > now + 2 * self.interval;
        self.next.fetch_update(Relaxed, Relaxed, |next| is_over(next).then_some(now + self.interval)).is_ok()
    }
}
