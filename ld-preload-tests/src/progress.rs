//! Waiting and measuring time on a host that may be busy with other work.
//!
//! A thread is *stalled* while it is ready to run and has no processor. Linux counts that time for each thread,
//! so a test can tell a slow product from a slow host. In a virtual machine, the time that the hypervisor takes away
//! from the processors counts as a stall too.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// A wait that lasts this long is taken for a hang. No test uses it as a deadline for the product.
pub(crate) const HANG_TIMEOUT: Duration = Duration::from_secs(60);
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A stopwatch that leaves out the time for which some processes were stalled.
///
/// It subtracts the stalls of all their threads, even where those overlap. So it matches the wall clock on an idle
/// host, and on a busy one it never shows more time than the processes really had.
pub struct ProgressClock {
    pids: Vec<u32>,
    started: Instant,
    /// The kernel's totals of stalled time at the last reading, by the file that each was read from.
    totals: BTreeMap<PathBuf, Duration>,
    stalled: Duration,
}

impl ProgressClock {
    /// Starts a clock that watches the processes with these PIDs, and their children.
    pub fn start(pids: &[u32]) -> Self {
        let totals = stall_totals(pids).collect();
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
        for (file, total) in stall_totals(&self.pids) {
            let previous = self.totals.insert(file, total).unwrap_or_default();
            self.stalled += total.saturating_sub(previous);
        }
        self.stalled
    }
}

/// Lists the threads of a process by their folders in `/proc`. A process that has ended has none.
pub(crate) fn thread_dirs(pid: u32) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Reads the kernel's totals of stalled time for these processes and their children, and for the whole machine.
fn stall_totals(pids: &[u32]) -> impl Iterator<Item = (PathBuf, Duration)> {
    let threads = pids.iter().flat_map(|&pid| children(pid).chain([pid])).flat_map(thread_dirs);
    // The second field of `schedstat` is the time spent waiting for a processor, in nanoseconds.
    let waits = threads.filter_map(|thread| read_total(thread.join("schedstat"), 1, Duration::from_nanos));
    // The ninth field of `/proc/stat` is the time that the hypervisor has stolen, in hundredths of a second.
    waits.chain(read_total("/proc/stat".into(), 8, |ticks| Duration::from_millis(10 * ticks)))
}

fn read_total(file: PathBuf, field: usize, unit: fn(u64) -> Duration) -> Option<(PathBuf, Duration)> {
    let total = fs::read_to_string(&file).ok()?.split_whitespace().nth(field)?.parse().ok()?;
    Some((file, unit(total)))
}

fn children(pid: u32) -> impl Iterator<Item = u32> {
    let list = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    Vec::from_iter(list.split_whitespace().filter_map(|child| child.parse().ok())).into_iter()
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
