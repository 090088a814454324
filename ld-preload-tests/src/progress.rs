//! Waiting and measuring time on a host that may be busy with other work.
//!
//! A thread is *stalled* while it is ready to run and has no processor. Linux counts that time for each thread,
//! so a test can tell a slow product from a slow host.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// A wait that lasts this long is taken for a hang. No test uses it as a deadline for the product.
pub(crate) const HANG_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A stopwatch that leaves out the time for which some processes were stalled.
///
/// It subtracts the stalls of all their threads, even where those overlap. So it matches the wall clock on an idle
/// host, and on a busy one it never shows more time than the processes really had.
pub struct ProgressClock {
    pids: Vec<u32>,
    started: Instant,
    /// Each thread's total of stalled time at the last reading, by its folder in `/proc`.
    totals: BTreeMap<PathBuf, Duration>,
    stalled: Duration,
}

impl ProgressClock {
    /// Starts a clock that watches the processes with these PIDs.
    pub fn start(pids: &[u32]) -> Self {
        let totals = pids.iter().flat_map(|&pid| stalls_by_thread(pid)).collect();
        Self { pids: pids.to_vec(), started: Instant::now(), totals, stalled: Duration::ZERO }
    }

    /// Returns the time since the start, less the stalls.
    pub fn elapsed(&mut self) -> Duration {
        let wall_time = self.started.elapsed();
        wall_time.saturating_sub(self.stalled())
    }

    /// Returns the fraction of the time since the start in which no watched thread was stalled, from 0 to 1.
    pub fn unstalled_fraction(&mut self) -> f64 {
        self.elapsed().div_duration_f64(self.started.elapsed())
    }

    /// Returns the sum of the stalls since the start. A thread that has ended counts up to the previous reading.
    pub fn stalled(&mut self) -> Duration {
        for (thread, total) in self.pids.iter().flat_map(|&pid| stalls_by_thread(pid)) {
            let previous = self.totals.insert(thread, total).unwrap_or_default();
            self.stalled += total.saturating_sub(previous);
        }
        self.stalled
    }
}

/// Lists the threads of a process by their folders in `/proc`. A process that has ended has none.
pub(crate) fn thread_dirs(pid: u32) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Reads how long each thread of a process has waited for a processor, which is the second field of `schedstat`.
fn stalls_by_thread(pid: u32) -> impl Iterator<Item = (PathBuf, Duration)> {
    thread_dirs(pid).filter_map(|thread| {
        let nanoseconds =
            fs::read_to_string(thread.join("schedstat")).ok()?.split(' ').nth(1)?.parse().ok()?;
        Some((thread, Duration::from_nanos(nanoseconds)))
    })
}

/// Polls until `condition` holds. `what` states the condition, for the message if it never does.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < HANG_TIMEOUT, "gave up waiting until {what}");
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Polls until `condition` holds, and fails if the process `pid` needs longer than `deadline` to get there.
/// The deadline is measured on a [`ProgressClock`].
#[track_caller]
pub fn within(deadline: Duration, pid: u32, what: &str, mut condition: impl FnMut() -> bool) {
    let mut clock = ProgressClock::start(&[pid]);
    let mut is_late = false;
    eventually(what, || {
        // The clock is read first, so that a stall of the test's own thread cannot make the process look late.
        let is_last_chance = clock.elapsed() > deadline;
        let holds = condition();
        is_late = is_last_chance && !holds;
        holds || is_late
    });
    assert!(!is_late, "it took more than {deadline:?} until {what}");
}

/// Takes a lock that keeps tests from running side by side. It is for tests that run a whole cluster, and for those
/// whose program judges its own timings and so cannot allow for stalls.
pub fn lock_timed_tests() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}
