//! Reproduces the time that a recorded program spent on the host between its CUDA calls.

use std::time::{Duration, Instant};

/// Linux ends a sleep about this late.
const TIMER_SLACK: Duration = Duration::from_micros(55);
/// No more lateness than this is made up for, so a replay that was stopped does not rush when it continues.
const MAX_LATENESS: Duration = Duration::from_millis(5);

/// Makes the pauses of a replay. It sleeps where it can, so that many replays fit on few processors, and shortens
/// later pauses when a sleep ends late. Time spent inside a driver call is never made up for, because a real program
/// would not get that time back either.
#[derive(Default)]
pub struct Pauses {
    lateness: Duration,
}

impl Pauses {
    /// Waits for `wanted`, less the lateness of earlier pauses.
    pub fn pause(&mut self, wanted: Duration) {
        let remaining = wanted.saturating_sub(self.lateness);
        self.lateness = self.lateness.saturating_sub(wanted);
        if remaining.is_zero() {
            return;
        }
        let began = Instant::now();
        std::thread::sleep(remaining.saturating_sub(TIMER_SLACK));
        // Spin for the rest. On a busy host, yielding the processor could lose it for milliseconds.
        while began.elapsed() < remaining {
            std::hint::spin_loop();
        }
        self.lateness = (began.elapsed() - remaining).min(MAX_LATENESS);
    }
}
