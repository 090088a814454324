//! Checks that the shim adds little time to a launch and to an allocation.

use std::io;

use anyhow::Result;

use super::finding::{Finding, copy_error, measured};
use super::harness::{Harness, Tenant};
use super::report::Report;
use crate::worker::{Request, Route};

/// The shim may always add this fraction of a call's own time, because a slow call also varies more.
const ALLOWED_FRACTION: f64 = 0.25;

pub fn check(harness: &Harness, report: &mut Report) -> io::Result<()> {
    let cap = harness.cap().to_string();
    let start = |flags: [&str; 2]| harness.start(&flags, Route::GetProcAddress);
    let mut workers = harness
        .start_unlimited()
        .and_then(|unlimited| Ok((unlimited, [start(["--memory", &cap])?, start(["--cores", "99"])?])));
    let (with_memory, with_cores) = (0, 1);
    for (name, index, request, allowed_us) in [
        ("a launch, with a memory share", with_memory, Request::TimeLaunch, 1.0),
        ("a launch, with a cores share", with_cores, Request::TimeLaunch, 3.0),
        ("an allocation and its free", with_memory, Request::TimeAllocation, 20.0),
    ] {
        let outcome = copy_error(workers.as_mut())
            .and_then(|(unlimited, limited)| compare([unlimited, &mut limited[index]], &request, allowed_us));
        report.add(name, format!("+{allowed_us} us or +{}%", ALLOWED_FRACTION * 100.0), outcome)?;
    }
    Ok(())
}

/// Times a call in an unlimited worker and in a limited one, and judges the difference.
fn compare(mut workers: [&mut Tenant; 2], request: &Request, allowed_us: f64) -> Result<Finding> {
    let mut fastest = [f64::MAX; 2];
    // The workers alternate, so that a slow period of the host affects both.
    for _ in 0..5 {
        for (worker, fastest) in workers.iter_mut().zip(&mut fastest) {
            *fastest = fastest.min(1e6 * worker.ask::<f64>(request)?);
        }
    }
    judge(fastest[0], fastest[1], allowed_us)
}

fn judge(unlimited_us: f64, limited_us: f64, allowed_us: f64) -> Result<Finding> {
    let added = limited_us - unlimited_us;
    measured(
        format!("{added:+.2} us on {unlimited_us:.2} us"),
        added <= allowed_us.max(ALLOWED_FRACTION * unlimited_us),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::check::finding::Verdict;

    #[test]
    fn a_call_fails_only_past_both_margins() {
        let passes = |unlimited, limited| judge(unlimited, limited, 20.0).unwrap().verdict == Verdict::Pass;
        assert_eq!(
            [passes(4.0, 23.0), passes(4.0, 25.0), passes(400.0, 490.0), passes(400.0, 510.0)],
            [true, false, true, false]
        );
    }
}
