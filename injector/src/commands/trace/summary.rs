//! Puts the figures and the diagnosis of every process in some traces together, in the order in which they started.

use std::collections::HashMap;

use serde::Serialize;

use super::diagnosis;
use super::figures::{self, Process};
use super::read::{Source, Trace};

/// Holds everything that `aliquot trace` reports.
#[derive(Serialize)]
pub struct Summary {
    pub files: Vec<Source>,
    pub processes: Vec<Process>,
}

impl Summary {
    /// Summarises some traces. Processes from different files are never merged, because two containers may use the
    /// same PID.
    pub fn new(traces: Vec<Trace>) -> Self {
        let (mut files, mut processes) = (Vec::new(), Vec::new());
        for Trace { source, processes: totals } in traces {
            let process = |((pid, card), totals)| Process::new(source.name.clone(), pid, card, totals);
            processes.extend(totals.into_iter().map(process));
            files.push(source);
        }
        processes.sort_by_key(|process| process.span.0);
        let mut first_event_on_card = HashMap::new();
        for process in &mut processes {
            let origin = *first_event_on_card.entry(process.card.clone()).or_insert(process.span.0);
            process.start_seconds = figures::seconds((process.span.0 - origin) as f64);
            process.findings = diagnosis::findings(process);
        }
        Self { files, processes }
    }
}

#[cfg(test)]
mod tests {
    use aliquot_share::limiter::Reason;
    use aliquot_share::time::{MILLISECOND, SECOND};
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
        let changes = Vec::from_iter(process.limits.iter().map(|limits| (limits.from_seconds, limits.cores)));
        assert_eq!(changes, [(0.0, Some(20.0)), (0.2, Some(50.0))]);
        assert_eq!(process.asked_percent, Some(40.0));
        let lifted = [limits(0, Some(20.0)), snapshot(200, |_| {}), limits(200, None), snapshot(400, |_| {})];
        assert_eq!(only_process(&lifted.concat()).asked_percent, Some(60.0));
    }

    #[test]
    fn waits_are_summed_by_reason() {
        let text = steady(|_| {}) + &wait(900, Reason::Turn, 200) + &wait(2000, Reason::Turn, 300);
        let waits = only_process(&text).waits;
        let figures = Vec::from_iter(
            waits.iter().map(|waits| (waits.reason, waits.count, waits.seconds, waits.percent)),
        );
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
        let ranked = Vec::from_iter(
            timings.most_expensive.iter().map(|kernel| (&*kernel.code, kernel.estimate_us, kernel.clean)),
        );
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
        let found = Vec::from_iter(
            summary.processes.iter().map(|process| (&*process.file, &*process.card, process.start_seconds)),
        );
        assert_eq!(found, [("two", "GPU-1", 0.0), ("one", "GPU-1", 0.5), ("one", "GPU-2", 0.0)]);
    }

    #[test]
    fn text_from_a_trace_cannot_inject_escape_codes_or_markup() {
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
            let text = String::from_iter(events.into_iter().map(|(kind, at, a, b)| event_with_numbers(kind, at, a, b)));
            let (summary, mut printed) = (summarise(&text), Vec::new());
            report::write(&summary, &mut printed).unwrap();
            let all = String::from_utf8(printed).unwrap() + &svg::draw(&summary.processes).unwrap();
            prop_assert!(all.len() < 100_000 && !all.contains("NaN") && !all.contains("inf"), "{all}");
        }
    }
}
