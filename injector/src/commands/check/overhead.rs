//! The time that the shim adds to a call.

use std::io;

use anyhow::Result;

use super::bench::{Bench, Tenant};
use super::report::{Finding, Report, again, found};
use crate::worker::{Request, Route};

/// A slow call also varies more, so this part of the bare call is always allowed.
const ALLOWED_PART: f64 = 0.25;

pub fn check(bench: &Bench, report: &mut Report) -> io::Result<()> {
    let cap = bench.cap().to_string();
    let start = |flags: [&str; 2]| bench.start(&flags, Route::GetProcAddress);
    let mut workers =
        bench.bare().and_then(|bare| Ok((bare, [start(["--memory", &cap])?, start(["--cores", "99"])?])));
    for (name, share, request, allowed_us) in [
        ("a launch, with a memory share", 0, Request::TimeLaunch, 1.0),
        ("a launch, with a cores share", 1, Request::TimeLaunch, 3.0),
        ("an allocation and its free", 0, Request::TimeAllocation, 20.0),
    ] {
        let outcome = again(workers.as_mut())
            .and_then(|(bare, limited)| compare([bare, &mut limited[share]], &request, allowed_us));
        report.add(name, format!("+{allowed_us} us or +{}%", ALLOWED_PART * 100.0), outcome)?;
    }
    Ok(())
}

fn compare(mut workers: [&mut Tenant; 2], request: &Request, allowed_us: f64) -> Result<Finding> {
    let mut fastest = [f64::MAX; 2];
    // In turns, so that a slow spell of the machine falls on both.
    for _ in 0..5 {
        for (worker, fastest) in workers.iter_mut().zip(&mut fastest) {
            *fastest = fastest.min(1e6 * worker.ask::<f64>(request)?);
        }
    }
    judge(fastest[0], fastest[1], allowed_us)
}

fn judge(bare_us: f64, limited_us: f64, allowed_us: f64) -> Result<Finding> {
    let added = limited_us - bare_us;
    found(format!("{added:+.2} us on {bare_us:.2} us"), added <= allowed_us.max(ALLOWED_PART * bare_us))
}

#[cfg(test)]
mod tests {
    use super::super::report::Verdict;
    use super::*;

    #[test]
    fn a_call_fails_only_past_both_allowances() {
        let passes = |bare, limited| judge(bare, limited, 20.0).unwrap().verdict == Verdict::Pass;
        assert_eq!(
            [passes(4.0, 23.0), passes(4.0, 25.0), passes(400.0, 490.0), passes(400.0, 510.0)],
            [true, false, true, false]
        );
    }
}
