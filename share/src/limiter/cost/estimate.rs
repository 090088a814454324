//! What one kind of launch costs in card time.
//!
//! A timing is *clean* if nobody else can have had the card during it, and *shared* otherwise. The estimate is
//! the mean of the clean ones. Without a recent clean one, it comes from the shared ones that look uninterrupted.

use super::collective::Collective;
use crate::limiter::tuning::*;
use crate::model::time::Nanos;

/// One launch between two events.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub length: Nanos,
    /// `None` if it is clean. Otherwise the part of the card that the process is thought to have while it has work.
    pub shared: Option<f64>,
    /// Whether unmanaged processes may be on the card.
    pub is_suspect: bool,
    /// Whether a wait for the card may come before the kernel in it.
    pub was_idle: bool,
    /// The part of it that no launch on another of the process's streams has paid for.
    pub uncovered: f64,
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
    uncovered: Mean,
    /// The longest that it has lately taken.
    peak: f64,
    shortest: f64,
    /// The latest timing, as far as it was believed.
    pub latest: f64,
    /// Clean timings in a row that were far above the estimate, or far below if negative.
    far_off: i32,
    pub timings: u32,
    pub collective: Collective,
}

impl CostEstimate {
    pub fn is_known(&self) -> bool {
        self.timings > 0
    }

    /// How long a launch runs on a card of its own.
    pub fn length(&self) -> Nanos {
        self.length as Nanos
    }

    /// What a launch adds to the process's time on the card. Launches that overlap divide that between them.
    pub fn cost(&self) -> Nanos {
        (self.length * self.uncovered.value) as Nanos
    }

    /// How much is at stake in one launch. It decides how often the kernel is timed.
    pub fn weight(&self) -> Nanos {
        let variation = (self.peak - self.length * (1.0 + SPREAD)).max(0.0);
        ((self.longest() as f64 + VARIATION_WEIGHT * variation) * self.uncovered.value) as Nanos
    }

    pub fn longest(&self) -> Nanos {
        self.length.max(self.peak) as Nanos
    }

    /// Learns from a timing, and returns what that launch is taken to have cost.
    pub fn learn(&mut self, now: Nanos, timing: Timing) -> Nanos {
        // The kernel may have been waiting for one on another card, so a long timing is only believed by steps.
        let measured = (timing.length as f64).min((MAX_WAIT as f64).max(CHANGE_FACTOR * self.latest));
        self.latest = measured;
        self.shortest = if self.shortest > 0.0 { self.shortest.min(measured) } else { measured };
        // A first launch finds cold caches.
        if self.timings == 1 && measured < self.length * (1.0 - SPREAD) {
            (self.clean.count, self.peak) = (0, 0.0);
        }
        if now > self.clean_at + NVML_MEMORY + TIMINGS_KEPT as u64 * QUIET_RATIO * self.length() {
            self.clean.count = 0;
        }
        self.timings = self.timings.saturating_add(1);
        self.uncovered.add(timing.uncovered);

        let believed = match timing.shared {
            None => {
                self.collective.observe(measured, self.shortest, timing.was_throttled);
                self.learn_clean(now, measured);
                measured
            }
            Some(own_part) => {
                self.shared.truncate(TIMINGS_KEPT - 1);
                self.shared.insert(0, (measured as f32, timing.was_idle));
                let (uninterrupted, by_shared) = self.by_shared(own_part);
                self.length = match self.clean {
                    Mean { count: 0, .. } => by_shared,
                    // An unmanaged process is noticed late, so the last clean timings may have held its slices.
                    Mean { value, .. } if timing.is_suspect => value.min(uninterrupted),
                    Mean { value, .. } => value,
                };
                self.length
            }
        };
        self.peak = believed.max(self.peak * (1.0 - 1.0 / TIMINGS_KEPT.pow(2) as f64));
        if timing.shared.is_some() && (timing.is_suspect || self.clean.count == 0) {
            self.peak = believed;
        }
        if self.collective.is_believed() {
            self.length = self.shortest;
        }
        (if self.collective.is_believed() { self.shortest } else { believed } * timing.uncovered) as Nanos
    }

    fn learn_clean(&mut self, now: Nanos, measured: f64) {
        self.far_off = match measured / self.length {
            ratio if ratio > CHANGE_FACTOR / 2.0 => self.far_off.max(0) + 1,
            ratio if ratio < 1.0 / CHANGE_FACTOR => self.far_off.min(0) - 1,
            _ => 0,
        };
        if self.far_off.unsigned_abs() >= IN_A_ROW {
            (self.clean.count, self.far_off) = (0, 0);
        }
        self.clean.add(measured);
        (self.length, self.clean_at) = (self.clean.value, now);
    }

    /// A launch that is shorter than a slice mostly runs whole, so the timings that stand out above the rest
    /// are dropped. A longer one is always interrupted, so it gets the process's part of its mean timing.
    /// This gives the mean of the timings that are kept, and the estimate.
    fn by_shared(&self, own_part: f64) -> (f64, f64) {
        let mut sorted = self.shared.clone();
        sorted.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (count, mut whole) = (sorted.len() as f64, Mean::default());
        for (index, &(length, was_idle)) in sorted.iter().enumerate() {
            let usual = whole.value * (1.0 + SPREAD) + MAX_CORRECTION as f64;
            // In a queue, an interruption comes at most once in a slice. More long timings are the kernel's own.
            let explained = count * whole.value / SHORTEST_SLICE as f64 + f64::from(IN_A_ROW);
            let is_mixture = !was_idle && count - index as f64 > explained;
            if whole.count == 0 || f64::from(length) <= usual || is_mixture {
                whole.add(length.into());
            }
        }

        let sliced = own_part * sorted.iter().map(|timing| f64::from(timing.0)).sum::<f64>() / count;
        let is_steady = 4 * whole.count >= sorted.len();
        let estimate = match whole.value as Nanos {
            ..SHORTEST_SLICE if sorted[sorted.len() / 2].0 < SHORTEST_SLICE as f32 => whole.value,
            _ if !is_steady && !sorted[sorted.len() / 2].1 => sliced,
            ..SURELY_SLICED => whole.value,
            _ => whole.value.min(sliced),
        };
        (whole.value, estimate)
    }
}
