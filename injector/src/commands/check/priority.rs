//! A server of high priority hardly notices a trainer of low priority, which still gets the idle time.
//!
//! Both halves are one row, because a trainer with no limit gets the idle time too.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::bench::{Bench, Tenant};
use super::report::{Finding, Report, found, skipped_as_busy};
use crate::worker::{Figures, Plan, Request, Requests};

const SETTLING: Duration = Duration::from_secs(1);
/// The best round counts, because a stall of the host only ever adds to a latency.
const ROUNDS: u32 = 3;
const ROUND: Duration = Duration::from_secs(2);
const REQUESTS_PER_SECOND: f64 = 100.0;
/// Each request is the same work, so a p99 of this many times the median is the host's doing.
const NOISY_RATIO: f64 = 1.5;
const IDLE_PERCENT: f64 = 60.0;

/// How far the server's latency may rise, which is by the larger of the two.
#[derive(Clone, Copy)]
struct Allowance {
    percent: f64,
    milliseconds: f64,
}

impl Allowance {
    /// It is 10% or 0.3 ms at the usual tolerance of 5.
    fn at(tolerance: u8) -> Self {
        Self { percent: 2.0 * f64::from(tolerance), milliseconds: 0.06 * f64::from(tolerance) }
    }
}

/// A server's figures over its rounds.
struct Served {
    p50_ms: f64,
    p75_ms: f64,
    p99_ms: f64,
    card_percent: f64,
}

pub fn check(bench: &Bench, report: &mut Report, tolerance: u8) -> io::Result<()> {
    let allowance = Allowance::at(tolerance);
    let outcome = if bench.is_busy(0) { skipped_as_busy() } else { measure(bench, allowance) };
    let asked = format!("+{}%/{:.1} ms; {IDLE_PERCENT}%", allowance.percent, allowance.milliseconds);
    report.add("a server beside a trainer", asked, outcome)
}

fn start(bench: &Bench, flags: &[&str], trace: &str) -> Result<Tenant> {
    let mut tenant = bench.ready(flags)?;
    tenant.ask::<()>(&Request::LoadTrace(trace.into()))?;
    Ok(tenant)
}

fn serve(server: &mut Tenant) -> Result<Served> {
    let mut served = Served { p50_ms: f64::MAX, p75_ms: f64::MAX, p99_ms: f64::MAX, card_percent: 0.0 };
    for round in 0..ROUNDS {
        let requests = Some(Requests { per_second: REQUESTS_PER_SECOND, seed: round.into() });
        let settling = if round == 0 { SETTLING } else { Duration::ZERO };
        let figures: Figures =
            server.ask(&Request::Replay(Plan { requests, settling, measuring: Some(ROUND) }))?;
        let least = |best: f64, next: Option<f64>| {
            next.map(|it| best.min(it)).context("the server finished no request")
        };
        served.p50_ms = least(served.p50_ms, figures.p50_ms)?;
        served.p75_ms = least(served.p75_ms, figures.p75_ms)?;
        served.p99_ms = least(served.p99_ms, figures.p99_ms)?;
        served.card_percent += figures.card_percent / f64::from(ROUNDS);
    }
    Ok(served)
}

fn measure(bench: &Bench, allowance: Allowance) -> Result<Finding> {
    let train = |span| Request::Replay(Plan { requests: None, settling: SETTLING, measuring: Some(span) });
    let alone = serve(&mut start(bench, &[], "llm_graph")?)?;
    let trainer_alone: Figures = start(bench, &[], "gpt_train")?.ask(&train(ROUND))?;

    let mut server = start(bench, &["--priority", "high"], "llm_graph")?;
    let mut trainer = start(bench, &["--priority", "low"], "gpt_train")?;
    trainer.send(&train(ROUND * ROUNDS))?;
    let (beside, trained): (_, Figures) = (serve(&mut server)?, trainer.receive()?);

    let idle = 1.0 - alone.card_percent / 100.0;
    ensure!(idle > 0.0, "the server leaves no idle time");
    let speed = trained.steps_per_second / trainer_alone.steps_per_second;
    bench.allow_for_other_work(2, judge(&alone, &beside, 100.0 * speed / idle, allowance)?)
}

fn judge(alone: &Served, beside: &Served, idle_percent: f64, allowance: Allowance) -> Result<Finding> {
    // The host's own stalls can be longer than any wait for the trainer, and would hide it in a p99.
    // The lone median is then what a request costs. Beside the trainer a median would not do, since even
    // one with no limit leaves the card idle for half of the requests.
    let (name, alone_ms, beside_ms, remark) = if alone.p99_ms > NOISY_RATIO * alone.p50_ms {
        ("p75", alone.p50_ms, beside.p75_ms, ", on a host too noisy for a p99")
    } else {
        ("p99", alone.p99_ms, beside.p99_ms, "")
    };
    let allowed_ms = allowance.milliseconds.max(alone_ms * allowance.percent / 100.0);
    found(
        format!("{name} {beside_ms:.2} ms for {alone_ms:.2}{remark}; {idle_percent:.0}% of the idle time"),
        beside_ms - alone_ms <= allowed_ms && idle_percent >= IDLE_PERCENT,
    )
}

#[cfg(test)]
mod tests {
    use super::super::report::Verdict;
    use super::*;

    fn served(p75_ms: f64, p99_ms: f64) -> Served {
        Served { p50_ms: p75_ms, p75_ms, p99_ms, card_percent: 12.0 }
    }

    #[test]
    fn a_noisy_host_is_judged_by_its_p75() {
        for (beside, verdict) in [(served(1.8, 16.6), Verdict::Fail), (served(1.45, 30.0), Verdict::Pass)] {
            let finding =
                judge(&Served { p75_ms: 2.6, ..served(1.3, 16.5) }, &beside, 90.0, Allowance::at(5)).unwrap();
            assert!(
                finding.verdict == verdict && finding.measured.starts_with("p75"),
                "{}",
                finding.measured
            );
        }
    }

    #[test]
    fn the_row_fails_past_both_allowances_or_with_a_starved_trainer() {
        for (alone, beside, idle, tolerance, passes) in [
            (1.6, 1.85, 61.0, 5, true),
            (1.6, 1.95, 61.0, 5, false),
            (1.6, 1.95, 61.0, 8, true),
            (10.0, 10.9, 61.0, 5, true),
            (10.0, 11.1, 61.0, 5, false),
            (1.6, 1.8, 40.0, 5, false),
        ] {
            let finding =
                judge(&served(alone, alone), &served(alone, beside), idle, Allowance::at(tolerance)).unwrap();
            assert_eq!(finding.verdict == Verdict::Pass, passes, "{}", finding.measured);
        }
    }
}
