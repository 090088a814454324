//! Reads the host's monotonic clock, and waits on it precisely.
//! Simulated cards run in real time, so this is the wall clock of every session outside the unit tests.

use std::sync::LazyLock;
use std::time::Duration;

/// A duration, or an instant on the monotonic clock, in nanoseconds.
pub type Nanos = u64;

/// The kernel wakes a sleeping thread about this much too late.
const SLEEP_OVERSHOOT: Nanos = 100_000;

/// How far this process's time namespace is ahead of the host. The file's first line is the monotonic clock's name,
/// seconds and nanoseconds.
static NAMESPACE_OFFSET: LazyLock<i64> = LazyLock::new(|| {
    let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
    let numbers = offsets.split_whitespace().skip(1).map(|number| number.parse().unwrap_or(0_i64));
    numbers.zip([1_000_000_000, 1]).map(|(number, unit)| number * unit).sum()
});

/// Reads the host's monotonic clock, which all its processes and containers share.
pub fn now() -> Nanos {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for writing.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    (time.tv_sec * 1_000_000_000 + time.tv_nsec - *NAMESPACE_OFFSET) as Nanos
}

/// Blocks until `instant`.
///
/// The thread sleeps for most of the wait and spins for the rest, so that even a wait of a microsecond is
/// accurate. It does not yield while it spins, because on a busy host that would lose the processor for
/// milliseconds.
pub fn wait_until(instant: Nanos) {
    while let left @ 1.. = instant.saturating_sub(now()) {
        match left.checked_sub(SLEEP_OVERSHOOT) {
            Some(sleep) => std::thread::sleep(Duration::from_nanos(sleep)),
            None => std::hint::spin_loop(),
        }
    }
}
