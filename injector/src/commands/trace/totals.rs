//! Adds up the events of one process on one card as they are read. `figures` later turns these totals into rates.
//! Times are in nanoseconds.

use std::collections::{BTreeMap, HashMap};

use aliquot_share::limiter::{Event, Qos, Reason, Snapshot};
use aliquot_share::time::Nanos;

use super::timeline::Timeline;

/// Accumulates a weighted mean.
#[derive(Clone, Copy, Default)]
pub struct Mean {
    sum: f64,
    weight: f64,
}

impl Mean {
    pub fn add(&mut self, value: f64, weight: f64) {
        self.sum += value * weight;
        self.weight += weight;
    }

    /// Returns the mean, or `None` if nothing with any weight has been added.
    pub fn get(self) -> Option<f64> {
        (self.weight > 0.0).then(|| self.sum / self.weight)
    }
}

/// Counts the timings of one kernel or graph.
#[derive(Clone, Copy, Default)]
pub struct KernelTotals {
    /// The estimate after the latest timing.
    pub estimate: Nanos,
    pub timings: usize,
    pub clean: usize,
}

/// Holds the running totals of one process on one card.
#[derive(Default)]
pub struct Totals {
    /// When the first and the last event happened.
    pub span: Option<(Nanos, Nanos)>,
    pub version: Option<String>,
    /// The time of each change of limits, with the new cores share and quality of service.
    pub limits: Vec<(Nanos, Option<f64>, Qos)>,
    /// When the limiter started, if the trace goes back that far.
    started_at: Option<Nanos>,

    /// The time that snapshots cover. The limiter writes none while a process is idle.
    pub covered: f64,
    pub charged: f64,
    pub launches: f64,
    /// This and the next five means are percentages, weighted by time.
    pub asked: Mean,
    pub shortfall: Mean,
    pub others_shortfall: Mean,
    pub greedy: Mean,
    pub utilisation: Mean,
    pub with_unmanaged: Mean,
    pub most_unmanaged: u32,
    pub most_neighbours: usize,
    pub nvml_correction: Mean,

    /// For each reason, the number of waits and their total length.
    pub waits: BTreeMap<Reason, (usize, f64)>,
    /// The kernels and graphs that were timed, by handle.
    pub kernels: HashMap<usize, KernelTotals>,
    pub timed_cost: f64,
    pub net_correction: f64,
    pub absolute_correction: f64,
    pub readings: usize,
    pub readings_with_samples: usize,
    pub timeline: Timeline,
}

impl Totals {
    /// Adds an event that happened at the time `at`.
    pub fn add(&mut self, at: Nanos, event: Event) {
        self.extend_span(at);
        match event {
            Event::Limits { version, cores, qos } => {
                if self.limits.is_empty() && self.covered == 0.0 {
                    self.started_at = self.span.map(|(first, _)| first);
                }
                let cores = cores.map(|cores| cores.clamp(0.0, 100.0));
                if self.limits.last().is_none_or(|last| (last.1, last.2) != (cores, qos)) {
                    self.limits.push((at, cores, qos));
                }
                self.version = Some(version);
            }
            Event::Wait { reason, length, .. } => {
                let (count, waited) = self.waits.entry(reason).or_default();
                *count += 1;
                *waited += length as f64;
                if reason.is_throttle() {
                    self.timeline.add_wait(at, length);
                }
            }
            Event::Timing { code, is_clean, charged, cost, estimate, .. } => {
                let kernel = self.kernels.entry(code).or_default();
                kernel.estimate = estimate;
                kernel.timings += 1;
                kernel.clean += usize::from(is_clean);
                let correction = cost as f64 - charged as f64;
                self.timed_cost += cost as f64;
                self.net_correction += correction;
                self.absolute_correction += correction.abs();
            }
            Event::Nvml { reading } => {
                self.readings += 1;
                self.readings_with_samples += usize::from(reading.sampled.is_some());
            }
            Event::Snapshot(snapshot) => self.add_snapshot(at, &snapshot),
        }
    }

    fn extend_span(&mut self, at: Nanos) {
        self.span = Some(self.span.map_or((at, at), |(first, last)| (first.min(at), last.max(at))));
    }

    fn add_snapshot(&mut self, at: Nanos, snapshot: &Snapshot) {
        // A snapshot's length is cut short if it reaches back to before the limiter started.
        let length = snapshot.length.min(at.saturating_sub(self.started_at.unwrap_or(0)));
        self.extend_span(at - length);
        let weight = length as f64;
        self.covered += weight;
        self.charged += snapshot.charged as f64;
        self.launches += snapshot.launches as f64;

        let asked = self.limits.last().and_then(|&(_, cores, _)| cores);
        let utilisation = snapshot.load.utilisation.map(|percent| f64::from(percent.min(100)));
        // A period with no cores limit counts as a share of 100%.
        self.asked.add(asked.unwrap_or(100.0), weight);
        utilisation.inspect(|&percent| self.utilisation.add(percent, weight));
        self.timeline.add_snapshot(at, length, snapshot.charged, asked, utilisation);

        let to_percent = |thousandths: u64| thousandths.min(1000) as f64 / 10.0;
        let percent_of_time = |condition: bool| if condition { 100.0 } else { 0.0 };
        self.shortfall.add(to_percent(snapshot.shortfall), weight);
        self.others_shortfall.add(to_percent(snapshot.others_shortfall), weight);
        self.greedy.add(percent_of_time(snapshot.is_greedy), weight);
        self.with_unmanaged.add(percent_of_time(snapshot.load.unmanaged > 0), weight);
        self.nvml_correction.add(snapshot.correction as f64, weight);
        self.most_unmanaged = self.most_unmanaged.max(snapshot.load.unmanaged);
        self.most_neighbours = self.most_neighbours.max(snapshot.neighbours);
    }
}
