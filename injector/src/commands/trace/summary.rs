//! The figures that `aliquot trace` reports. Their names are those of its JSON.

use std::cmp::Reverse;
use std::collections::HashMap;

use aliquot_share::limiter::{Qos, Reason};
use aliquot_share::time::{MICROSECOND, Nanos, SECOND};
use serde::Serialize;

use super::diagnosis::{self, Finding};
use super::read::{Source, Trace};
use super::timeline::{Curves, Timeline};
use super::totals::Totals;

const DEAREST_KERNELS: usize = 5;

#[derive(Serialize)]
pub struct Summary {
    pub files: Vec<Source>,
    pub processes: Vec<Process>,
}

/// One process on one card. Its rates and percentages are of `covered_seconds`.
#[derive(Serialize)]
pub struct Process {
    pub file: String,
    pub pid: u32,
    pub card: String,
    pub version: Option<String>,
    pub limits: Vec<Limits>,
    /// This counts from the first event of any process on the card.
    pub start_seconds: f64,
    pub seconds: f64,
    pub covered_seconds: f64,
    pub asked_percent: Option<f64>,
    pub charged_percent: Option<f64>,
    pub launches_per_second: Option<f64>,
    pub waits: Vec<Waits>,
    pub timings: Timings,
    pub nvml: Nvml,
    pub sharing: Sharing,
    pub findings: Vec<Finding>,
    #[serde(skip)]
    span: (Nanos, Nanos),
    #[serde(skip)]
    timeline: Timeline,
}

#[derive(Serialize)]
pub struct Limits {
    /// This counts from the process's first event.
    pub from_seconds: f64,
    pub cores: Option<f64>,
    #[serde(flatten)]
    pub qos: Qos,
}

#[derive(Serialize)]
pub struct Waits {
    pub reason: Reason,
    pub count: usize,
    pub seconds: f64,
    pub percent: Option<f64>,
}

#[derive(Serialize)]
pub struct Timings {
    pub count: usize,
    pub clean_percent: Option<f64>,
    pub kernels: usize,
    /// The mean size of a correction, whichever way it went.
    pub mean_correction_us: Option<f64>,
    /// These two are parts of the cost of the timed launches.
    pub absolute_correction_percent: Option<f64>,
    pub net_correction_percent: Option<f64>,
    pub dearest: Vec<Kernel>,
}

#[derive(Serialize)]
pub struct Kernel {
    /// It is text because many readers of JSON would round an address.
    pub code: String,
    pub estimate_us: f64,
    pub timings: usize,
    pub clean: usize,
}

#[derive(Serialize)]
pub struct Nvml {
    pub readings: usize,
    pub utilisation_percent: Option<f64>,
    pub most_unmanaged: u32,
    pub unmanaged_percent: Option<f64>,
    /// It is unknown if a neighbour did all the reading.
    pub has_samples: Option<bool>,
    pub correction_us: Option<f64>,
}

#[derive(Serialize)]
pub struct Sharing {
    pub most_neighbours: usize,
    pub greedy_percent: Option<f64>,
    pub shortfall_percent: Option<f64>,
    pub others_shortfall_percent: Option<f64>,
}

fn seconds(nanos: f64) -> f64 {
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

impl Summary {
    /// Files stay apart, because two containers may use the same PID.
    pub fn new(traces: Vec<Trace>) -> Self {
        let (mut files, mut processes) = (Vec::new(), Vec::new());
        for Trace { source, processes: totals } in traces {
            let process = |((pid, card), totals)| Process::new(source.name.clone(), pid, card, totals);
            processes.extend(totals.into_iter().map(process));
            files.push(source);
        }
        processes.sort_by_key(|process| process.span.0);
        let mut origins = HashMap::new();
        for process in &mut processes {
            let origin = *origins.entry(process.card.clone()).or_insert(process.span.0);
            process.start_seconds = seconds((process.span.0 - origin) as f64);
        }
        Self { files, processes }
    }
}

impl Process {
    fn new(file: String, pid: u32, card: String, totals: Totals) -> Self {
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
        let mut process = Self {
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
        };
        process.findings = diagnosis::findings(&process);
        process
    }

    pub fn title(&self) -> String {
        format!("Process {} on {}, from {}", self.pid, self.card, self.file)
    }

    pub fn curves(&self, most_steps: usize) -> Curves {
        self.timeline.curves(self.span, most_steps)
    }
}

impl Timings {
    fn new(totals: &Totals) -> Self {
        let mut kernels = Vec::from_iter(&totals.kernels);
        kernels.sort_unstable_by_key(|&(code, kernel)| (Reverse(kernel.estimate), code));
        let count: usize = totals.kernels.values().map(|kernel| kernel.timings).sum();
        let clean: usize = totals.kernels.values().map(|kernel| kernel.clean).sum();
        let dearest = kernels.iter().take(DEAREST_KERNELS).map(|(code, kernel)| Kernel {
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
            dearest: dearest.collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use aliquot_share::time::MILLISECOND;
    use proptest::prelude::*;

    use super::*;
    use crate::commands::trace::fixtures::*;
    use crate::commands::trace::{read, report, svg};

    #[test]
    fn rates_leave_out_the_time_before_the_limiter_started_and_the_time_that_it_slept() {
        let text = steady(|_| {}) + &snapshot(60_000, |_| {});
        let process = only_process(&text);
        assert_eq!((process.seconds, process.covered_seconds), (60.0, 10.2));
        assert_eq!((process.asked_percent, process.charged_percent), (Some(30.0), Some(30.0)));
        assert_eq!(process.launches_per_second.map(f64::round), Some(500.0));
        assert_eq!(process.nvml.utilisation_percent, Some(31.0));
    }

    #[test]
    fn a_trace_that_has_lost_its_beginning_counts_all_of_its_first_snapshot() {
        let process = only_process(&snapshot(200, |_| {}));
        assert_eq!((process.seconds, process.charged_percent), (0.2, Some(30.0)));
        assert_eq!(process.asked_percent, None);
    }

    #[test]
    fn a_share_that_changes_is_weighted_by_time() {
        let before = [limits(0, Some(20.0)), snapshot(200, |_| {}), limits(200, Some(20.0))];
        let after = [limits(200, Some(50.0)), snapshot(400, |_| {}), snapshot(600, |_| {})];
        let process = only_process(&[before, after].concat().concat());
        let changes = Vec::from_iter(process.limits.iter().map(|it| (it.from_seconds, it.cores)));
        assert_eq!(changes, [(0.0, Some(20.0)), (0.2, Some(50.0))]);
        assert_eq!(process.asked_percent, Some(40.0));
        let lifted = [limits(0, Some(20.0)), snapshot(200, |_| {}), limits(200, None), snapshot(400, |_| {})];
        assert_eq!(only_process(&lifted.concat()).asked_percent, Some(60.0));
    }

    #[test]
    fn waits_are_summed_by_reason() {
        let text = steady(|_| {}) + &wait(900, Reason::Turn, 200) + &wait(2000, Reason::Turn, 300);
        let waits = only_process(&text).waits;
        let figures = Vec::from_iter(waits.iter().map(|it| (it.reason, it.count, it.seconds, it.percent)));
        assert_eq!(figures, [(Reason::Tokens, 50, 7.0, Some(70.0)), (Reason::Turn, 2, 0.5, Some(5.0))]);
    }

    #[test]
    fn kernels_are_ranked_by_their_last_estimate_and_corrections_count_both_ways() {
        let text = [
            timing(1, 0xa, false, 20, 500),
            timing(2, 0xb, true, 300, 300),
            timing(3, 0xa, true, 500, 100),
            timing(4, 0xa, true, 100, 100),
        ];
        let timings = only_process(&text.concat()).timings;
        assert_eq!((timings.count, timings.kernels, timings.clean_percent), (4, 2, Some(75.0)));
        let ranked = Vec::from_iter(timings.dearest.iter().map(|it| (&*it.code, it.estimate_us, it.clean)));
        assert_eq!(ranked, [("0xb", 300.0, 1), ("0xa", 100.0, 2)]);
        assert_eq!(timings.mean_correction_us, Some(220.0));
        assert_eq!(timings.absolute_correction_percent, Some(88.0));
        assert_eq!(timings.net_correction_percent, Some(8.0));
    }

    #[test]
    fn one_pid_on_two_cards_or_in_two_files_is_kept_apart() {
        let one = limits(500, None) + &limits(700, None).replace("GPU-1", "GPU-2");
        let read = |name, text: &str| read::from_reader(name, text.as_bytes()).unwrap();
        let summary = Summary::new(vec![read("one", &one), read("two", &limits(0, None))]);
        let found =
            Vec::from_iter(summary.processes.iter().map(|it| (&*it.file, &*it.card, it.start_seconds)));
        assert_eq!(found, [("two", "GPU-1", 0.0), ("one", "GPU-1", 0.5), ("one", "GPU-2", 0.0)]);
    }

    #[test]
    fn text_from_a_trace_stays_text() {
        let text = steady(|_| {})
            .replace("GPU-1", r"\u001b[2J\u009b\u202e\uffff<script>&")
            .replace("9.9.9", r"\u001b]0;title\u0007");
        let (summary, mut printed) = (summarise(&text), Vec::new());
        report::write(&summary, &mut printed).unwrap();
        let printed = String::from_utf8(printed).unwrap();
        assert!(printed.contains("on ?[2J???<script>&,") && printed.contains("?]0;title?"), "{printed}");
        assert!(svg::draw(&summary.processes).unwrap().contains("?[2J???&lt;script&gt;&amp;"));
    }

    fn extreme() -> impl Strategy<Value = u64> {
        prop_oneof![0..3u64, 0..SECOND, Just(200 * MILLISECOND), Just(1 << 63), Just(u64::MAX), any::<u64>()]
    }

    proptest! {
        #[test]
        fn any_numbers_give_a_short_report_and_a_small_picture(
            events in prop::collection::vec((0..4u8, extreme(), extreme(), extreme()), 1..12)
        ) {
            let text = String::from_iter(events.into_iter().map(|(kind, at, a, b)| made_of(kind, at, a, b)));
            let (summary, mut printed) = (summarise(&text), Vec::new());
            report::write(&summary, &mut printed).unwrap();
            let all = String::from_utf8(printed).unwrap() + &svg::draw(&summary.processes).unwrap();
            prop_assert!(all.len() < 100_000 && !all.contains("NaN") && !all.contains("inf"), "{all}");
        }
    }
}
