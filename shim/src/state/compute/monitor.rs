//! What launching threads share with the monitor thread, which `ops::compute::monitor` runs.

use std::sync::atomic::{AtomicBool, AtomicU64};

use aliquot_share::time::{MILLISECOND, Nanos};

use crate::base::clock::RateLimit;

/// Holds the state of the monitor thread.
pub struct MonitorState {
    pub is_running: AtomicBool,
    /// Is set when the program exits. The thread then charges for the last launches, and ends.
    pub is_exiting: AtomicBool,
    /// When to try again after the thread could not be started, or zero if it could.
    pub retry_at: AtomicU64,
    /// When a launch last asked the limiter. The thread ends once this is long ago.
    pub last_activity: AtomicU64,
    /// Limits how often waiting launches reap the tenant's dead processes.
    pub reap_timer: RateLimit,
}

impl MonitorState {
    /// A launch that has waited this long reaps dead processes, and does so again at this interval.
    pub const REAP_INTERVAL: Nanos = 100 * MILLISECOND;
}

impl Default for MonitorState {
    fn default() -> Self {
        Self {
            is_running: AtomicBool::new(false),
            is_exiting: AtomicBool::new(false),
            retry_at: AtomicU64::new(0),
            last_activity: AtomicU64::new(0),
            reap_timer: RateLimit::new(Self::REAP_INTERVAL),
        }
    }
}
