//! Compute shares, judged by the work done against an unlimited run.

use std::io;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::bench::{Bench, Tenant};
use super::report::{Finding, Report, Verdict, again, found, skipped_as_busy};
use crate::worker::{Batch, Request};

const SETTLING: Duration = Duration::from_secs(2);
const MEASURING: Duration = Duration::from_secs(4);
/// No group is near an even split, which tenants would get with no limits.
const GROUPS: [(&str, &[u8]); 3] =
    [("alone", &[30]), ("2 tenants", &[25, 65]), ("4 tenants", &[10, 15, 25, 40])];

pub fn check(bench: &Bench, report: &mut Report, tolerance: u8) -> io::Result<()> {
    let batch =
        |milliseconds, kernels, as_graph| Batch { rounds: bench.rounds(milliseconds), kernels, as_graph };
    let batches = [
        ("0.1 ms kernels", batch(0.1, 100, false)),
        ("50 ms kernels", batch(50.0, 1, false)),
        ("graphs of 10 ms", batch(0.5, 20, true)),
    ];
    // Once other work is seen, the card is left to it.
    let mut is_busy = bench.is_busy(0);
    let unlimited =
        if is_busy { Ok(Vec::new()) } else { unlimited_rates(bench, batches.map(|(_, batch)| batch)) };

    for (group, shares) in GROUPS {
        is_busy = is_busy || bench.is_busy(0);

        for (index, (kernels, batch)) in batches.into_iter().enumerate() {
            let outcome = if is_busy {
                skipped_as_busy()
            } else {
                again(unlimited.as_ref()).and_then(|unlimited| {
                    // New ones each time, or they would still be paying for the last row's work.
                    let mut tenants = shares
                        .iter()
                        .map(|share| bench.ready(&["--cores", &share.to_string()]))
                        .collect::<Result<Vec<_>>>()?;
                    let finding = judge(shares, &rates(&mut tenants, batch)?, unlimited[index], tolerance)?;
                    bench.allow_for_other_work(tenants.len(), finding)
                })
            };
            is_busy = outcome.as_ref().is_ok_and(|finding| finding.verdict == Verdict::Skipped);
            let asked: Vec<_> = shares.iter().map(u8::to_string).collect();
            report.add(
                format!("{group}, {kernels}"),
                format!("{} ±{tolerance}", asked.join(" ")),
                outcome,
            )?;
        }
    }
    Ok(())
}

fn unlimited_rates(bench: &Bench, batches: [Batch; 3]) -> Result<Vec<f64>> {
    let mut tenant = bench.bare()?;
    let work = |batch| Request::Work { batch, settling: SETTLING / 4, measuring: MEASURING / 4 };
    batches.into_iter().map(|batch| tenant.ask(&work(batch))).collect()
}

/// The batches that each tenant finishes in a second, with all of them at work.
fn rates(tenants: &mut [Tenant], batch: Batch) -> Result<Vec<f64>> {
    let work = Request::Work { batch, settling: SETTLING, measuring: MEASURING };
    tenants.iter_mut().try_for_each(|tenant| tenant.send(&work))?;
    // Every answer is read before any error is returned, or the next row would get a stale one.
    let answers: Vec<_> = tenants.iter_mut().map(|tenant| tenant.receive()).collect();
    answers.into_iter().collect()
}

fn judge(shares: &[u8], rates: &[f64], unlimited: f64, tolerance: u8) -> Result<Finding> {
    ensure!(unlimited > 0.0, "an unlimited run finished no work");
    let received = rates.iter().map(|rate| 100.0 * rate / unlimited);
    let holds = received
        .clone()
        .zip(shares)
        .all(|(received, &share)| (received - f64::from(share)).abs() <= tolerance.into());
    found(received.map(|percent| format!("{percent:.1}")).collect::<Vec<_>>().join(" "), holds)
}
