//! Adds up the events of one process on one card. Times are in nanoseconds.

use std::collections::{BTreeMap, HashMap};

use aliquot_share::limiter::{Event, Qos, Reason, Snapshot};
use aliquot_share::time::Nanos;

use super::timeline::Timeline;

/// A weighted mean.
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

    pub fn get(self) -> Option<f64> {
        (self.weight > 0.0).then(|| self.sum / self.weight)
    }
}

#[derive(Clone, Copy, Default)]
pub struct KernelTotals {
    /// The latest one.
    pub estimate: Nanos,
    pub timings: usize,
    pub clean: usize,
}

#[derive(Default)]
pub struct Totals {
    /// When the first and the last event happened.
    pub span: Option<(Nanos, Nanos)>,
    pub version: Option<String>,
    /// Each cores share and quality of service, and when it began.
    pub limits: Vec<(Nanos, Option<f64>, Qos)>,
    /// When the limiter started, if the trace goes back that far.
    started_at: Option<Nanos>,

    /// The time that snapshots cover. They stop while a process is idle.
    pub covered: f64,
    pub charged: f64,
    pub launches: f64,
    /// These means are percentages, weighted by time.
    pub asked: Mean,
    pub shortfall: Mean,
    pub others_shortfall: Mean,
    pub greedy: Mean,
    pub utilisation: Mean,
    pub with_unmanaged: Mean,
    pub most_unmanaged: u32,
    pub most_neighbours: usize,
    pub nvml_correction: Mean,

    /// The number of waits and their length.
    pub waits: BTreeMap<Reason, (usize, f64)>,
    pub kernels: HashMap<usize, KernelTotals>,
    pub timed_cost: f64,
    pub net_correction: f64,
    pub absolute_correction: f64,
    pub readings: usize,
    pub readings_with_samples: usize,
    pub timeline: Timeline,
}

impl Totals {
    pub fn add(&mut self, at: Nanos, event: Event) {
        self.cover(at);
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

    fn cover(&mut self, at: Nanos) {
        self.span = Some(self.span.map_or((at, at), |(first, last)| (first.min(at), last.max(at))));
    }

    fn add_snapshot(&mut self, at: Nanos, snapshot: &Snapshot) {
        // No snapshot can cover the time before the limiter started, whatever it says.
        let length = snapshot.length.min(at.saturating_sub(self.started_at.unwrap_or(0)));
        self.cover(at - length);
        let weight = length as f64;
        self.covered += weight;
        self.charged += snapshot.charged as f64;
        self.launches += snapshot.launches as f64;

        let asked = self.limits.last().and_then(|&(_, cores, _)| cores);
        let utilisation = snapshot.load.utilisation.map(|percent| f64::from(percent.min(100)));
        // While its share is lifted, a tenant may have the whole card.
        self.asked.add(asked.unwrap_or(100.0), weight);
        utilisation.inspect(|&percent| self.utilisation.add(percent, weight));
        self.timeline.add_snapshot(at, length, snapshot.charged, asked, utilisation);

        let of_thousandths = |part: u64| part.min(1000) as f64 / 10.0;
        let all_if = |is_so: bool| if is_so { 100.0 } else { 0.0 };
        self.shortfall.add(of_thousandths(snapshot.shortfall), weight);
        self.others_shortfall.add(of_thousandths(snapshot.others_shortfall), weight);
        self.greedy.add(all_if(snapshot.is_greedy), weight);
        self.with_unmanaged.add(all_if(snapshot.load.unmanaged > 0), weight);
        self.nvml_correction.add(snapshot.correction as f64, weight);
        self.most_unmanaged = self.most_unmanaged.max(snapshot.load.unmanaged);
        self.most_neighbours = self.most_neighbours.max(snapshot.neighbours);
    }
}
