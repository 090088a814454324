//! Replays the recorded CUDA calls of a real model in a loop: step after step as a trainer does, or one step for each
//! request as a server does.
//!
//! `script` turns the trace into driver calls, `pauses` makes the host's delays between them, and `tally` counts the
//! steps and their latencies.

mod pauses;
mod script;
mod tally;

use std::time::{Duration, Instant};

use aliquot_simulator::trace::Trace;
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use self::pauses::Pauses;
pub use self::script::Script;
pub use self::tally::Figures;
use self::tally::Tally;
use super::cuda::{Cuda, Route};
use super::session::Session;

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Says how to replay a trace, and for how long.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Plan {
    /// The requests that start the steps. With `None`, each step starts as soon as the last has ended.
    pub arrivals: Option<Arrivals>,
    /// How long the replay runs before the total starts to count.
    pub warm_up: Duration,
    /// How long the total counts. With `None`, the replay never ends.
    pub measuring: Option<Duration>,
}

/// Describes requests that arrive as a Poisson process, which means independently of each other.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Arrivals {
    pub per_second: f64,
    pub seed: u64,
}

impl Arrivals {
    /// Returns the endless sequence of arrival times after `time`.
    fn times_after(self, mut time: Instant) -> impl Iterator<Item = Instant> {
        let mut random = fastrand::Rng::with_seed(self.seed);
        std::iter::repeat_with(move || {
            time += Duration::from_secs_f64(-(1.0 - random.f64()).ln() / self.per_second);
            time
        })
    }
}

/// Starts CUDA in this process, and then does what [`replay`] does.
pub fn replay_in_this_process(
    trace: &Trace,
    plan: Plan,
    report: impl FnMut(Figures) -> Result<()>,
) -> Result<Figures> {
    let mut session = Session::start(Route::GetProcAddress).map_err(|error| {
        let has_no_driver = error.is::<libloading::Error>();
        error.context(if has_no_driver {
            "cannot start CUDA (`--simulate` needs no card)"
        } else {
            "cannot start CUDA"
        })
    })?;
    let script = Script::new(&mut session, trace)?;
    replay(&session.cuda, &script, plan, report)
}

/// Replays a script, and returns the total. About once a second it gives `report` the figures since the last report.
/// Every period begins and ends between two steps, so no step is counted in part.
pub fn replay(
    cuda: &Cuda,
    script: &Script,
    plan: Plan,
    mut report: impl FnMut(Figures) -> Result<()>,
) -> Result<Figures> {
    let mut now = Instant::now();
    let mut arrivals = plan.arrivals.map(|arrivals| arrivals.times_after(now).peekable());
    let (mut steps, mut pauses) = (script.steps.iter().cycle(), Pauses::default());
    let mut play_for = |length: Option<Duration>| -> Result<Figures> {
        let (mut total, mut recent) = (Tally::new(now), Tally::new(now));
        let end = length.map(|length| now + length);
        while end.is_none_or(|end| now < end) {
            let next_report = recent.began + REPORT_INTERVAL;
            match arrivals.as_mut().and_then(|arrivals| arrivals.peek_mut()) {
                Some(arrival) if *arrival > now => {
                    std::thread::sleep(end.unwrap_or(next_report).min(next_report).min(*arrival) - now);
                    (now, pauses) = (Instant::now(), Pauses::default());
                    // If the sleep ended late, move the arrival too. That delay is the host's, and not the card's.
                    *arrival = now.max(*arrival);
                }
                _ => {
                    let (step, began) = (steps.next().context("the trace has no steps")?, Instant::now());
                    script.play(cuda, step, &mut pauses)?;
                    now = Instant::now();
                    let since_arrival =
                        arrivals.as_mut().and_then(Iterator::next).map(|arrival| now - arrival);
                    total.add(step.card_time, now - began, since_arrival);
                    recent.add(step.card_time, now - began, since_arrival);
                }
            }
            if now >= next_report {
                report(std::mem::replace(&mut recent, Tally::new(now)).figures(now))?;
            }
        }
        Ok(total.figures(now))
    };
    play_for(Some(plan.warm_up))?;
    play_for(plan.measuring)
}
