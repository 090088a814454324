//! Turns the totals of one process into the rates and percentages that `aliquot trace` reports. The structs here
//! define the output of `--json`.

use std::cmp::Reverse;

use aliquot_share::limiter::{Qos, Reason};
use aliquot_share::time::{MICROSECOND, Nanos, SECOND};
use serde::Serialize;

use super::timeline::{Curves, Timeline};
use super::totals::Totals;

/// This many kernels are listed, starting with the one that has the largest estimate.
const KERNELS_LISTED: usize = 5;

/// Holds the figures of one process on one card. Its rates and percentages are relative to `covered_seconds`.
#[derive(Serialize)]
pub struct Process {
    pub file: String,
    pub pid: u32,
    pub card: String,
    /// The version of the shim that wrote the trace.
    pub version: Option<String>,
    pub limits: Vec<Limits>,
    /// The time from the first event of any process on the card to this process's first event.
    pub start_seconds: f64,
    /// The time from the process's first event to its last.
    pub seconds: f64,
    /// The time that the process's snapshots cover, which leaves out long idle periods.
    pub covered_seconds: f64,
    /// The tenant's cores share, averaged over time.
    pub asked_percent: Option<f64>,
    /// The card time that the limiter charged to the process.
    pub charged_percent: Option<f64>,
    pub launches_per_second: Option<f64>,
    pub waits: Vec<Waits>,
    pub timings: Timings,
    pub nvml: Nvml,
    pub sharing: Sharing,
    pub findings: Vec<Finding>,
    /// The times of the process's first and last events.
    #[serde(skip)]
    pub span: (Nanos, Nanos),
    #[serde(skip)]
    timeline: Timeline,
}

/// Holds one sentence of the diagnosis.
#[derive(Serialize)]
pub struct Finding {
    /// A name for scripts, which stays the same when the text changes.
    pub kind: &'static str,
    pub text: String,
}

/// Holds the limits that applied from one moment until the next change.
#[derive(Serialize)]
pub struct Limits {
    /// The time since the process's first event.
    pub from_seconds: f64,
    pub cores: Option<f64>,
    #[serde(flatten)]
    pub qos: Qos,
}

/// Sums up the waits that had one reason.
#[derive(Serialize)]
pub struct Waits {
    pub reason: Reason,
    pub count: usize,
    pub seconds: f64,
    pub percent: Option<f64>,
}

/// Sums up the launches that were timed. A timing is clean if no other process had work on the card during it. Its
/// correction is the measured cost less what the launch had been charged.
#[derive(Serialize)]
pub struct Timings {
    pub count: usize,
    pub clean_percent: Option<f64>,
    pub kernels: usize,
    /// The mean size of a correction, ignoring its sign.
    pub mean_correction_us: Option<f64>,
    /// The sum of the corrections' sizes, as a percentage of the cost of the timed launches.
    pub absolute_correction_percent: Option<f64>,
    /// The sum of the corrections with their signs, as a percentage of the same cost.
    pub net_correction_percent: Option<f64>,
    pub most_expensive: Vec<Kernel>,
}

/// Holds the last estimate of one kernel or graph, and the number of timings behind it.
#[derive(Serialize)]
pub struct Kernel {
    /// The kernel's handle. It is a string, because many JSON parsers would round a number this large.
    pub code: String,
    pub estimate_us: f64,
    pub timings: usize,
    pub clean: usize,
}

/// Sums up what NVML said of the card.
#[derive(Serialize)]
pub struct Nvml {
    pub readings: usize,
    pub utilisation_percent: Option<f64>,
    pub most_unmanaged: u32,
    /// The percentage of the time for which an unmanaged process was on the card.
    pub unmanaged_percent: Option<f64>,
    /// Whether NVML gives samples for single processes. It is unknown if only a neighbour read NVML.
    pub has_samples: Option<bool>,
    /// What the limiter added to each launch's charge because of NVML's figures.
    pub correction_us: Option<f64>,
}

/// Sums up how the process shared the card. A shortfall is the part of a share that was wanted and not received.
#[derive(Serialize)]
pub struct Sharing {
    pub most_neighbours: usize,
    /// The percentage of the time for which the process wanted the card without pause, and so took turns.
    pub greedy_percent: Option<f64>,
    pub shortfall_percent: Option<f64>,
    pub others_shortfall_percent: Option<f64>,
}

/// Converts nanoseconds to seconds.
pub fn seconds(nanos: f64) -> f64 {
    nanos / SECOND as f64
}

fn microseconds(nanos: f64) -> f64 {
    nanos / MICROSECOND as f64
}

fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| part / whole)
}

fn percent(part: f64, whole: f64) -> Option<f64> {
    ratio(100.0 * part, whole)
}

impl Process {
    /// Computes a process's figures. `start_seconds` and `findings` are left for the caller to fill in.
    pub fn new(file: String, pid: u32, card: String, totals: Totals) -> Self {
        let span @ (first, last) = totals.span.unwrap_or_default();
        let limits = |&(at, cores, qos): &(Nanos, _, _)| Limits {
            from_seconds: seconds((at - first) as f64),
            cores,
            qos,
        };
        let waits = |(&reason, &(count, waited))| Waits {
            reason,
            count,
            seconds: seconds(waited),
            percent: percent(waited, totals.covered),
        };
        Self {
            file,
            pid,
            card,
            limits: totals.limits.iter().map(limits).collect(),
            start_seconds: 0.0,
            seconds: seconds((last - first) as f64),
            covered_seconds: seconds(totals.covered),
            asked_percent: totals
                .asked
                .get()
                .filter(|_| totals.limits.iter().any(|(_, cores, _)| cores.is_some())),
            charged_percent: percent(totals.charged, totals.covered),
            launches_per_second: ratio(totals.launches, seconds(totals.covered)),
            waits: totals.waits.iter().map(waits).collect(),
            timings: Timings::new(&totals),
            nvml: Nvml {
                readings: totals.readings,
                utilisation_percent: totals.utilisation.get(),
                most_unmanaged: totals.most_unmanaged,
                unmanaged_percent: totals.with_unmanaged.get(),
                has_samples: (totals.readings > 0).then_some(totals.readings_with_samples > 0),
                correction_us: totals.nvml_correction.get().map(microseconds),
            },
            sharing: Sharing {
                most_neighbours: totals.most_neighbours,
                greedy_percent: totals.greedy.get(),
                shortfall_percent: totals.shortfall.get(),
                others_shortfall_percent: totals.others_shortfall.get(),
            },
            findings: Vec::new(),
            span,
            version: totals.version,
            timeline: totals.timeline,
        }
    }

    /// Returns the heading for the process in the report and in the plot.
    pub fn title(&self) -> String {
        format!("Process {} on {}, from {}", self.pid, self.card, self.file)
    }

    /// Returns the process's figures over time, in at most `max_steps` steps.
    pub fn curves(&self, max_steps: usize) -> Curves {
        self.timeline.curves(self.span, max_steps)
    }
}

impl Timings {
    fn new(totals: &Totals) -> Self {
        let mut kernels = Vec::from_iter(&totals.kernels);
        kernels.sort_unstable_by_key(|&(code, kernel)| (Reverse(kernel.estimate), code));
        let count: usize = totals.kernels.values().map(|kernel| kernel.timings).sum();
        let clean: usize = totals.kernels.values().map(|kernel| kernel.clean).sum();
        let most_expensive = kernels.iter().take(KERNELS_LISTED).map(|(code, kernel)| Kernel {
            code: format!("{code:#x}"),
            estimate_us: microseconds(kernel.estimate as f64),
            timings: kernel.timings,
            clean: kernel.clean,
        });
        Self {
            count,
            clean_percent: percent(clean as f64, count as f64),
            kernels: kernels.len(),
            mean_correction_us: ratio(microseconds(totals.absolute_correction), count as f64),
            absolute_correction_percent: percent(totals.absolute_correction, totals.timed_cost),
            net_correction_percent: percent(totals.net_correction, totals.timed_cost),
            most_expensive: most_expensive.collect(),
        }
    }
}
