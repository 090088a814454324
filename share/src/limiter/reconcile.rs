//! Calibrates the charges against NVML's utilisation figure for the whole card.
//!
//! While the process is alone on the card, that figure is its own use. The difference from its charges is then the
//! bias of the events, which matters for kernels of a few microseconds. On a contended card, the difference is what
//! the other processes use.

use super::activity::CardLoad;
use super::tuning::*;
use crate::model::time::Nanos;

/// Sums over the recent readings, in which older ones count for less.
#[derive(Clone, Copy, Default)]
struct Totals {
    /// Card time by the estimates alone.
    estimated: f64,
    launches: f64,
    /// Card time by NVML.
    measured: f64,
}

#[derive(Default)]
pub struct Reconciler {
    /// What is added to the estimate of every launch.
    pub correction: i64,
    /// The fraction of the card's time that other processes have recently used.
    pub others: f64,
    /// Whether the driver cannot time launches and the card is still busy, so that there may be more to charge.
    pub is_charging_by_utilisation: bool,
    /// The card time charged and the launches made since the last reading.
    charged: i64,
    launches: u64,
    read_at: Nanos,
    /// NVML lags, so its figures count only once the process has been busy and alone for a while.
    steady_since: Nanos,
    totals: Totals,
    /// For how long the process has been throttled and idle since the card last had any idle time.
    idle_on_full_card: Nanos,
    saturated_until: Nanos,
}

impl Reconciler {
    pub fn add(&mut self, charged: i64, launches: u64) {
        self.charged = self.charged.saturating_add(charged);
        self.launches += launches;
    }

    /// Counts time in which the process was throttled, and had no work on the card.
    pub fn note_idle(&mut self, now: Nanos, length: Nanos) {
        self.idle_on_full_card += length;
        if self.idle_on_full_card > SATURATION_PROBE {
            (self.idle_on_full_card, self.saturated_until) = (0, now + NVML_MEMORY);
        }
    }

    /// Returns whether other processes have recently filled all the time that this one left.
    pub fn is_saturated(&self, now: Nanos) -> bool {
        now < self.saturated_until
    }

    /// Updates the correction from a reading. If the driver cannot time launches, returns the card time that NVML
    /// measured beyond what was charged. Otherwise returns zero.
    pub fn update(&mut self, load: CardLoad, is_alone: bool, can_time: bool) -> i64 {
        let Some(utilisation) = load.utilisation.filter(|_| load.read_at > self.read_at) else { return 0 };
        let now = load.read_at;
        if utilisation < FULL_CARD {
            (self.idle_on_full_card, self.saturated_until) = (0, 0);
        }
        let elapsed = now - std::mem::replace(&mut self.read_at, now);
        let (charged, launches) = (std::mem::take(&mut self.charged), std::mem::take(&mut self.launches));
        if elapsed > 2 * RECENT {
            self.steady_since = now;
            return 0;
        }
        let measured = elapsed as f64 * f64::from(utilisation) / 100.0;
        let step = (elapsed as f64 / RECENT as f64).min(1.0);
        self.others += ((measured - charged as f64) / elapsed as f64 - self.others) * step;

        // On a contended card, the utilisation may all be other processes' once this one has stopped launching.
        self.is_charging_by_utilisation = !can_time && utilisation > 0 && (is_alone || launches > 0);
        if !can_time && !is_alone && launches == 0 {
            return 0;
        }
        if can_time && (!is_alone || launches == 0) {
            self.steady_since = now;
        }
        if can_time && now < self.steady_since + RECENT - NVML_PERIOD {
            return 0;
        }
        let kept = 1.0 - (elapsed as f64 / NVML_MEMORY as f64).min(1.0);
        let estimated = charged as f64 - self.correction as f64 * launches as f64;
        let Totals { estimated, launches, measured: all_measured } = Totals {
            estimated: self.totals.estimated * kept + estimated,
            launches: self.totals.launches * kept + launches as f64,
            measured: self.totals.measured * kept + measured,
        };
        self.totals = Totals { estimated, launches, measured: all_measured };
        let per_launch = ((all_measured - estimated) / launches.max(1.0)) as i64;
        if can_time {
            // Events cannot be wrong by more than this. A larger difference means that NVML missed some work or
            // counted it twice.
            let is_plausible = per_launch.unsigned_abs() <= MAX_CORRECTION;
            self.correction = if is_plausible { per_launch } else { 0 };
            return 0;
        }
        self.correction = per_launch.max(-(FIRST_GUESS as i64));
        measured as i64 - charged
    }
}
