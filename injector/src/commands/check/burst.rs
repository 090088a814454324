//! Checks that a tenant with a burst takes all of an idle card, and falls back to its own share when the owner of the
//! rest starts to work.
//!
//! The two promises are one row, because a tenant with no limit at all would pass the first.

use std::io;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::finding::{Finding, measured, skipped_as_busy};
use super::harness::Harness;
use super::report::Report;
use crate::worker::{Batch, Request};

const BURSTER_CORES: u8 = 30;
const OWNER_CORES: u8 = 70;
const WARM_UP: Duration = Duration::from_millis(1500);
const MEASURING: Duration = Duration::from_secs(4);
/// Alone, the tenant is judged in windows of one NVML period. A wrong sample would stop a burst for that long.
const ALONE_WINDOW_SECONDS: f64 = 0.2;
/// Beside the owner, the windows must be longer, because the two tenants take turns on the card.
const SHARED_WINDOW_SECONDS: f64 = 1.0;

/// Holds the work that a tenant did, as percentages of what an unlimited worker does in the same time.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Received {
    mean: f64,
    /// The percentage in the tenant's worst window.
    least: f64,
}

pub fn check(harness: &Harness, report: &mut Report, tolerance: u8) -> io::Result<()> {
    let outcome = if harness.is_busy(0) { skipped_as_busy() } else { measure(harness, tolerance.into()) };
    report.add(
        "alone, then beside an owner",
        format!("{}+, then {BURSTER_CORES} ±{tolerance}", 100 - tolerance),
        outcome,
    )
}

/// Runs the bursting tenant alone and then beside the owner, and judges both against an unlimited worker.
fn measure(harness: &Harness, tolerance: f64) -> Result<Finding> {
    let batch = Batch { rounds: harness.rounds(0.5), kernels: 20, as_graph: false };
    let unlimited: f64 = harness.start_with_kernel(&[])?.ask(&Request::Throughput {
        batch,
        warm_up: WARM_UP / 4,
        measuring: MEASURING / 4,
    })?;
    ensure!(unlimited > 0.0, "an unlimited run finished no work");
    let work = Request::BatchEnds { batch, warm_up: WARM_UP, measuring: MEASURING };

    let mut burster = harness.start_with_kernel(&["--cores", &BURSTER_CORES.to_string(), "--burst"])?;
    let alone = received(&burster.ask::<Vec<f64>>(&work)?, ALONE_WINDOW_SECONDS, unlimited);
    let mut owner = harness.start_with_kernel(&["--cores", &OWNER_CORES.to_string()])?;
    owner.send(&work)?;
    let beside = received(&burster.ask::<Vec<f64>>(&work)?, SHARED_WINDOW_SECONDS, unlimited);
    let owner_percent = received(&owner.receive::<Vec<f64>>()?, SHARED_WINDOW_SECONDS, unlimited).mean;
    harness.account_for_other_work(2, judge(alone, beside, owner_percent, tolerance)?)
}

/// Returns a tenant's mean rate and its worst rate in any `window` of seconds. `ends` holds the times at which its
/// batches ended, and `unlimited` is the batches that an unlimited worker finishes in a second.
fn received(ends: &[f64], window: f64, unlimited: f64) -> Received {
    let (from, to) = (WARM_UP.as_secs_f64(), (WARM_UP + MEASURING).as_secs_f64());
    // The start and the end of the measurement are added, so that a stall next to either is seen too.
    let times = [&[from], ends, &[to]].concat();
    let rates = times.iter().enumerate().filter_map(|(first, start)| {
        let last = times.partition_point(|&end| end < start + window);
        Some((last - first) as f64 / (times.get(last)? - start))
    });
    let percent = |rate| 100.0 * rate / unlimited;
    Received {
        mean: percent(ends.len() as f64 / (to - from)),
        least: percent(rates.fold(f64::MAX, f64::min)),
    }
}

/// Judges the bursting tenant's work `alone` and `beside` the owner, and the percentage that the owner got.
fn judge(alone: Received, beside: Received, owner_percent: f64, tolerance: f64) -> Result<Finding> {
    let takes_the_card = alone.mean >= 100.0 - tolerance && alone.least >= 100.0 - 3.0 * tolerance;
    let keeps_its_share = beside.least >= f64::from(BURSTER_CORES) - tolerance;
    // The shares add up to 100, so context switches use up a part of them. The larger share loses the most.
    let gives_back = beside.mean <= f64::from(BURSTER_CORES) + tolerance
        && owner_percent >= f64::from(OWNER_CORES) - 2.0 * tolerance;
    let show = |Received { mean, least }| format!("{mean:.1} (least {least:.1})");
    let text = format!("{}, then {} beside {owner_percent:.1}", show(alone), show(beside));
    measured(text, takes_the_card && keeps_its_share && gives_back)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::check::finding::Verdict;

    #[test]
    fn a_stall_lowers_the_worst_window_wherever_it_falls() {
        let steady = (0..400).map(|batch| 1.505 + f64::from(batch) / 100.0);
        assert!(received(&Vec::from_iter(steady.clone()), ALONE_WINDOW_SECONDS, 100.0).least > 99.0);
        for stall in [1.5, 3.0, 5.35] {
            let ends = Vec::from_iter(steady.clone().filter(|end| !(stall..stall + 0.15).contains(end)));
            let Received { mean, least } = received(&ends, ALONE_WINDOW_SECONDS, 100.0);
            assert!(mean == 96.25 && least < 35.0, "{stall}: {mean} {least}");
        }
        assert_eq!(received(&[], ALONE_WINDOW_SECONDS, 100.0).mean, 0.0);
    }

    #[test]
    fn each_promise_can_fail_the_row() {
        let passes = |[mean, least, beside, lowest, owner_percent]: [f64; 5]| {
            let finding =
                judge(Received { mean, least }, Received { mean: beside, least: lowest }, owner_percent, 5.0);
            finding.unwrap().verdict == Verdict::Pass
        };
        let good = [98.0, 92.0, 28.0, 27.0, 65.0];
        assert!(passes(good));
        for (index, bad) in [90.1, 16.0, 46.0, 21.7, 55.0].into_iter().enumerate() {
            let mut figures = good;
            figures[index] = bad;
            assert!(!passes(figures), "{figures:?}");
        }
    }
}
