//! Estimates the card time of one kind of launch from its timings.
//!
//! A timing is *clean* if nobody else can have had the card during it, and *shared* otherwise. The estimate is
//! the mean of the clean ones. Without a recent clean one, it comes from the shared ones that look uninterrupted.

use super::collective::Collective;
use crate::limiter::tuning::*;
use crate::model::time::Nanos;

/// The measurement of one launch between two events.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub length: Nanos,
    /// `None` if the timing is clean. Otherwise the fraction of the card that the process probably had during it.
    pub shared: Option<f64>,
    /// Whether unmanaged processes may be on the card.
    pub may_have_unmanaged: bool,
    /// Whether the stream was idle, so that the timing may include a wait for the card before the kernel started.
    pub was_idle: bool,
    /// The fraction of it that no launch on another stream pays for, or `None` if that is not known yet.
    pub exclusive: Option<f64>,
    /// Whether its process was throttled since the last launch of this kind.
    pub was_throttled: bool,
}

/// A moving average that starts as a plain mean.
#[derive(Clone, Copy, Debug, Default)]
struct Mean {
    value: f64,
    count: usize,
}

impl Mean {
    fn add(&mut self, value: f64) {
        self.count = (self.count + 1).min(TIMINGS_KEPT);
        self.value += (value - self.value) / self.count as f64;
    }
}

#[derive(Clone, Debug, Default)]
pub struct CostEstimate {
    length: f64,
    clean: Mean,
    /// When the latest clean timing arrived.
    pub clean_at: Nanos,
    /// The latest shared timings, newest first, and whether each began on an idle stream.
    shared: Vec<(f32, bool)>,
    exclusive: Mean,
    /// The longest recent timing. It fades slowly.
    peak: f64,
    shortest: f64,
    /// The part of the latest timing that was accepted.
    pub latest: f64,
    /// How many clean timings in a row were far above the estimate, or far below it if this is negative.
    outliers_in_a_row: i32,
    pub timings: u32,
    pub collective: Collective,
}

impl CostEstimate {
    pub fn is_known(&self) -> bool {
        self.timings > 0
    }

    /// Returns how long a launch runs when its process has the card to itself.
    pub fn length(&self) -> Nanos {
        self.length as Nanos
    }

    /// Returns what a launch adds to the process's card time. It is less than the length if launches overlap.
    pub fn cost(&self) -> Nanos {
        (self.length * self.mean_exclusive()) as Nanos
    }

    /// Returns the launch's weight, a pessimistic length. It decides how much of a batch the launch uses, and how
    /// often it is timed.
    pub fn weight(&self) -> Nanos {
        let variation = (self.peak - self.length * (1.0 + SPREAD)).max(0.0);
        (self.longest() as f64 + VARIATION_WEIGHT * variation) as Nanos
    }

    pub fn longest(&self) -> Nanos {
        self.length.max(self.peak) as Nanos
    }

    /// Updates the estimate from a timing, and returns what the timed launch is taken to have cost.
    pub fn learn(&mut self, now: Nanos, timing: Timing) -> Nanos {
        // The kernel may have been waiting for one on another card, so a very long timing is accepted only in steps.
        let measured = (timing.length as f64).min((MAX_WAIT as f64).max(CHANGE_FACTOR * self.latest));
        self.latest = measured;
        self.shortest = if self.shortest > 0.0 { self.shortest.min(measured) } else { measured };
        // The first launch ran with cold caches, so a much shorter second timing replaces it.
        if self.timings == 1 && measured < self.length * (1.0 - SPREAD) {
            (self.clean.count, self.peak) = (0, 0.0);
        }
        // Clean timings expire, but only after several chances of a quiet window have passed.
        if now > self.clean_at + NVML_MEMORY + TIMINGS_KEPT as u64 * QUIET_RATIO * self.length() {
            self.clean.count = 0;
        }
        self.timings = self.timings.saturating_add(1);
        if let Some(fraction) = timing.exclusive {
            self.learn_exclusive(fraction);
        }

        let accepted = match timing.shared {
            None => {
                self.collective.observe(measured, self.shortest, timing.was_throttled);
                self.learn_clean(now, measured);
                measured
            }
            Some(own_fraction) => {
                self.shared.truncate(TIMINGS_KEPT - 1);
                self.shared.insert(0, (measured as f32, timing.was_idle));
                let (uninterrupted, from_shared) = self.estimate_from_shared(own_fraction);
                self.length = match self.clean {
                    Mean { count: 0, .. } => from_shared,
                    // An unmanaged process is noticed late, so the last clean timings may have included its time
                    // slices.
                    Mean { value, .. } if timing.may_have_unmanaged => value.min(uninterrupted),
                    Mean { value, .. } => value,
                };
                self.length
            }
        };
        self.peak = accepted.max(self.peak * (1.0 - 1.0 / TIMINGS_KEPT.pow(2) as f64));
        if timing.shared.is_some() && (timing.may_have_unmanaged || self.clean.count == 0) {
            self.peak = accepted;
        }
        if self.collective.is_detected() {
            self.length = self.shortest;
        }
        let length = if self.collective.is_detected() { self.shortest } else { accepted };
        (length * timing.exclusive.unwrap_or(self.mean_exclusive())) as Nanos
    }

    pub fn learn_exclusive(&mut self, fraction: f64) {
        self.exclusive.add(fraction);
    }

    fn mean_exclusive(&self) -> f64 {
        if self.exclusive.count == 0 { 1.0 } else { self.exclusive.value }
    }

    fn learn_clean(&mut self, now: Nanos, measured: f64) {
        self.outliers_in_a_row = match measured / self.length {
            ratio if ratio > GROWTH_FACTOR => self.outliers_in_a_row.max(0) + 1,
            ratio if ratio < 1.0 / CHANGE_FACTOR => self.outliers_in_a_row.min(0) - 1,
            _ => 0,
        };
        if self.outliers_in_a_row.unsigned_abs() >= IN_A_ROW {
            (self.clean.count, self.outliers_in_a_row) = (0, 0);
        }
        self.clean.add(measured);
        (self.length, self.clean_at) = (self.clean.value, now);
    }

    /// Estimates the length from shared timings alone. Returns the mean of those that look uninterrupted, and the
    /// estimate.
    ///
    /// A launch that is shorter than a time slice usually runs whole, so the timings that stand out above the rest
    /// are dropped. A longer launch is always interrupted, so its estimate is its mean timing times `own_fraction`.
    fn estimate_from_shared(&self, own_fraction: f64) -> (f64, f64) {
        let mut sorted = self.shared.clone();
        sorted.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (count, mut whole) = (sorted.len() as f64, Mean::default());
        for (index, &(length, was_idle)) in sorted.iter().enumerate() {
            let usual = whole.value * (1.0 + SPREAD) + MAX_CORRECTION as f64;
            // A busy stream is interrupted at most once in each slice. If there are more long timings than that
            // explains, the kernel itself is sometimes long.
            let explained = count * whole.value / SHORTEST_SLICE as f64 + f64::from(IN_A_ROW);
            let is_mixture = !was_idle && count - index as f64 > explained;
            if whole.count == 0 || f64::from(length) <= usual || is_mixture {
                whole.add(length.into());
            }
        }

        let sliced = own_fraction * sorted.iter().map(|timing| f64::from(timing.0)).sum::<f64>() / count;
        let is_steady = whole.count as f64 >= STEADY_FRACTION * count;
        let estimate = match whole.value as Nanos {
            ..SHORTEST_SLICE if sorted[sorted.len() / 2].0 < SHORTEST_SLICE as f32 => whole.value,
            _ if !is_steady && !sorted[sorted.len() / 2].1 => sliced,
            ..SURELY_SLICED => whole.value,
            _ => whole.value.min(sliced),
        };
        (whole.value, estimate)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::time::MICROSECOND;

    const CLEAN: Timing = Timing {
        length: 0,
        shared: None,
        may_have_unmanaged: false,
        was_idle: false,
        exclusive: None,
        was_throttled: false,
    };
    const SHARED: Timing = Timing { shared: Some(0.5), ..CLEAN };

    /// Returns the estimate after these timings. All lengths are in microseconds.
    fn after(timings: &[(u64, Timing)]) -> u64 {
        let mut estimate = CostEstimate::default();
        for &(length, timing) in timings {
            estimate.learn(0, Timing { length: length * MICROSECOND, ..timing });
        }
        estimate.length() / MICROSECOND
    }

    #[test]
    fn a_shorter_shared_timing_overrules_clean_ones_only_if_an_unmanaged_process_may_have_spoilt_them() {
        let then = |timing| after(&[(10_000, CLEAN), (10_000, CLEAN), (4000, timing)]);
        assert_eq!([then(SHARED), then(Timing { may_have_unmanaged: true, ..SHARED })], [10_000, 4000]);
    }

    #[test]
    fn a_rare_short_timing_is_believed_only_if_the_long_ones_may_have_waited_for_the_card() {
        let mostly_long = |timing| after(&[&[(2000, timing)], &[(10_000, timing); 7][..]].concat());
        assert_eq!([mostly_long(SHARED), mostly_long(Timing { was_idle: true, ..SHARED })], [4500, 2000]);
    }
}
