//! Picks which short launches to time. It picks at random, so that a program's own rhythm cannot bias an estimate.
//!
//! With one stream, it picks single launches. With several, it picks a *run* of consecutive launches, because
//! overlap shows only between launches that are all timed.

use crate::limiter::tuning::{LEAD_IN, MAX_WAIT, RECENT, TIMED_RUN, TIMING_PERIOD};
use crate::model::time::Nanos;

/// Whether a launch is timed.
#[derive(Clone, Copy, PartialEq)]
pub enum Sampling {
    Untimed,
    /// One of the first launches of a run. It is timed only to show what the later ones overlap.
    LeadIn,
    Timed,
}

#[derive(Default)]
pub struct TimingSampler {
    last_stream: Option<u64>,
    has_streams_until: Nanos,
    /// The weight of the launches since the last random draw.
    weight: Nanos,
    /// The weight that is still to be launched before the run that has been drawn starts.
    run_starts_after: Option<Nanos>,
    left_in_run: u32,
    timed_at: Nanos,
}

impl TimingSampler {
    pub fn is_in_run(&self) -> bool {
        self.left_in_run > 0
    }

    /// Returns whether the process has recently launched on more than one stream.
    pub fn has_streams(&self, now: Nanos) -> bool {
        now < self.has_streams_until
    }

    /// Returns the most weight that a thread may launch without asking, so that it misses no launch of a run.
    pub fn max_budget(&self) -> Nanos {
        if self.is_in_run() { 0 } else { self.run_starts_after.unwrap_or(Nanos::MAX) }
    }

    /// Counts launches towards the next draw. `must_time` says that they are timed in any case.
    pub fn add_weight(&mut self, now: Nanos, weight: Nanos, must_time: bool) {
        // Runs must be spread evenly over the short launches. If long ones counted, runs would favour the times when
        // long launches are busy, and the overlap would be overestimated.
        if !(must_time && self.has_streams(now)) {
            self.weight += weight;
            self.run_starts_after = self.run_starts_after.map(|left| left.saturating_sub(weight));
        }
    }

    /// Decides whether to time a launch. With `skips_draw`, the random draw is left to the next launch that asks.
    pub fn choose(
        &mut self,
        now: Nanos,
        stream: u64,
        must_time: bool,
        skips_draw: bool,
        random: &mut fastrand::Rng,
    ) -> Sampling {
        if self.last_stream.replace(stream).is_some_and(|last| last != stream) {
            self.has_streams_until = now + RECENT;
        }
        let run = if self.has_streams(now) { TIMED_RUN } else { 1 };
        if !self.is_in_run() && !must_time {
            if self.run_starts_after.is_none() && !skips_draw && self.draw(now, run, random) {
                // One thread often asks because another has just launched. Starting a random way later keeps that
                // from making the two look as if they always overlapped.
                self.run_starts_after = Some(if run > 1 { random.u64(..TIMING_PERIOD) } else { 0 });
            }
            if self.run_starts_after.take_if(|left| *left == 0).is_none() {
                return Sampling::Untimed;
            }
            self.left_in_run = run;
        }
        self.timed_at = now;
        let is_lead_in = !must_time && self.left_in_run > TIMED_RUN - LEAD_IN;
        self.left_in_run = self.left_in_run.saturating_sub(1);
        if is_lead_in { Sampling::LeadIn } else { Sampling::Timed }
    }

    /// Returns true with a probability that is proportional to the weight launched since the last draw.
    fn draw(&mut self, now: Nanos, run: u32, random: &mut fastrand::Rng) -> bool {
        let spacing = Nanos::from(run.div_ceil(2));
        // A launch with a low estimate is seldom drawn. The deadline finds one whose kernel has since grown.
        let is_overdue = now > self.timed_at + MAX_WAIT * spacing;
        random.u64(..TIMING_PERIOD * spacing) < std::mem::take(&mut self.weight) || is_overdue
    }
}
