//! A burst takes an idle card, and gives it back to the owner of the rest.
//!
//! Both halves are one row, because a tenant with no limit takes an idle card too.

use std::io;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::bench::Bench;
use super::report::{Finding, Report, found, skipped_as_busy};
use crate::worker::{Batch, Request};

const FLOOR: u8 = 30;
const OWNED: u8 = 70;
const SETTLING: Duration = Duration::from_millis(1500);
const MEASURING: Duration = Duration::from_secs(4);
/// As long as one of NVML's periods, which is how long a wrong sample would hold a burst back.
const DIP_SECONDS: f64 = 0.2;
/// Beside the owner the card is handed out in turns, so a short span says nothing of the floor.
const FLOOR_SECONDS: f64 = 1.0;

/// Work done, in percent of an unlimited run's.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Received {
    mean: f64,
    /// In its worst span.
    least: f64,
}

pub fn check(bench: &Bench, report: &mut Report, tolerance: u8) -> io::Result<()> {
    let outcome = if bench.is_busy(0) { skipped_as_busy() } else { measure(bench, tolerance.into()) };
    report.add(
        "alone, then beside an owner",
        format!("{}+, then {FLOOR} ±{tolerance}", 100 - tolerance),
        outcome,
    )
}

fn measure(bench: &Bench, tolerance: f64) -> Result<Finding> {
    let batch = Batch { rounds: bench.rounds(0.5), kernels: 20, as_graph: false };
    let unlimited: f64 =
        bench.ready(&[])?.ask(&Request::Work { batch, settling: SETTLING / 4, measuring: MEASURING / 4 })?;
    ensure!(unlimited > 0.0, "an unlimited run finished no work");
    let work = Request::BatchEnds { batch, settling: SETTLING, measuring: MEASURING };

    let mut borrower = bench.ready(&["--cores", &FLOOR.to_string(), "--burst"])?;
    let alone = received(&borrower.ask::<Vec<f64>>(&work)?, DIP_SECONDS, unlimited);
    let mut owner = bench.ready(&["--cores", &OWNED.to_string()])?;
    owner.send(&work)?;
    let beside = received(&borrower.ask::<Vec<f64>>(&work)?, FLOOR_SECONDS, unlimited);
    let owned = received(&owner.receive::<Vec<f64>>()?, FLOOR_SECONDS, unlimited).mean;
    bench.allow_for_other_work(2, judge(alone, beside, owned, tolerance)?)
}

/// `ends` are the seconds at which batches ended, and `unlimited` is batches a second.
fn received(ends: &[f64], span: f64, unlimited: f64) -> Received {
    let (from, to) = (SETTLING.as_secs_f64(), (SETTLING + MEASURING).as_secs_f64());
    // With the edges among them, a stall at either end is a span too.
    let times = [&[from], ends, &[to]].concat();
    let rates = times.iter().enumerate().filter_map(|(first, start)| {
        let last = times.partition_point(|&end| end < start + span);
        Some((last - first) as f64 / (times.get(last)? - start))
    });
    let percent = |rate| 100.0 * rate / unlimited;
    Received {
        mean: percent(ends.len() as f64 / (to - from)),
        least: percent(rates.fold(f64::MAX, f64::min)),
    }
}

fn judge(alone: Received, beside: Received, owned: f64, tolerance: f64) -> Result<Finding> {
    let takes_the_card = alone.mean >= 100.0 - tolerance && alone.least >= 100.0 - 3.0 * tolerance;
    let keeps_its_floor = beside.least >= f64::from(FLOOR) - tolerance;
    // The two fill the card, so the switches come out of their shares, and most of all out of the larger.
    let gives_back =
        beside.mean <= f64::from(FLOOR) + tolerance && owned >= f64::from(OWNED) - 2.0 * tolerance;
    let show = |Received { mean, least }| format!("{mean:.1} (least {least:.1})");
    let measured = format!("{}, then {} beside {owned:.1}", show(alone), show(beside));
    found(measured, takes_the_card && keeps_its_floor && gives_back)
}

#[cfg(test)]
mod tests {
    use super::super::report::Verdict;
    use super::*;

    #[test]
    fn a_stall_is_a_dip_wherever_it_falls() {
        let steady = (0..400).map(|batch| 1.505 + f64::from(batch) / 100.0);
        assert!(received(&Vec::from_iter(steady.clone()), DIP_SECONDS, 100.0).least > 99.0);
        for stall in [1.5, 3.0, 5.35] {
            let ends = Vec::from_iter(steady.clone().filter(|end| !(stall..stall + 0.15).contains(end)));
            let Received { mean, least } = received(&ends, DIP_SECONDS, 100.0);
            assert!(mean == 96.25 && least < 35.0, "{stall}: {mean} {least}");
        }
        assert_eq!(received(&[], DIP_SECONDS, 100.0).mean, 0.0);
    }

    #[test]
    fn each_promise_can_fail_the_row() {
        let passes = |[mean, least, beside, lowest, owned]: [f64; 5]| {
            let finding =
                judge(Received { mean, least }, Received { mean: beside, least: lowest }, owned, 5.0);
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
