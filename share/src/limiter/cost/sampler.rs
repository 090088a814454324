//! Picks the short launches to time. It picks at random, so that a program's own rhythm cannot bias an estimate.

use crate::limiter::tuning::{MAX_WAIT, RECENT, TIMED_RUN, TIMING_PERIOD};
use crate::model::time::Nanos;

#[derive(Clone, Copy, PartialEq)]
pub enum Choice {
    Untimed,
    /// One of the first of a run. It is timed only to show what the rest overlap.
    LeadIn,
    Timed,
}

#[derive(Default)]
pub struct TimingSampler {
    last_stream: Option<u64>,
    has_streams_until: Nanos,
    left_in_run: u32,
    /// The weight of all launches since the last draw.
    weight: Nanos,
    timed_at: Nanos,
}

impl TimingSampler {
    pub fn is_in_run(&self) -> bool {
        self.left_in_run > 0
    }

    /// Whether the process has lately launched on more than one stream.
    pub fn has_streams(&self, now: Nanos) -> bool {
        now < self.has_streams_until
    }

    pub fn add_weight(&mut self, weight: Nanos) {
        self.weight += weight;
    }

    /// A launch that `is_due` is always timed. One that `defers` leaves the draw to the next.
    pub fn choose(
        &mut self,
        now: Nanos,
        stream: u64,
        is_due: bool,
        defers: bool,
        random: &mut fastrand::Rng,
    ) -> Choice {
        if self.last_stream.replace(stream).is_some_and(|last| last != stream) {
            self.has_streams_until = now + RECENT;
        }
        let run = if self.has_streams(now) { TIMED_RUN } else { 1 };
        if !self.is_in_run() && !is_due {
            let period = TIMING_PERIOD * Nanos::from(run.div_ceil(2));
            // A low estimate is seldom checked, so without a deadline a kernel that has grown would keep it for long.
            let is_overdue = now > self.timed_at + MAX_WAIT * Nanos::from(run.div_ceil(2));
            if defers || random.u64(..period) >= std::mem::take(&mut self.weight) && !is_overdue {
                return Choice::Untimed;
            }
            self.left_in_run = run;
        }
        self.timed_at = now;
        let is_lead_in = !is_due && self.left_in_run > run - run / 4;
        self.left_in_run = self.left_in_run.saturating_sub(1);
        if is_lead_in { Choice::LeadIn } else { Choice::Timed }
    }
}
