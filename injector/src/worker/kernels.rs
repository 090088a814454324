//! Runs the worker's kernel, and measures how long it takes and how much of it gets done.
//!
//! All times here come from CUDA events, and so from the card's clock. A delay on the host does not distort them.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::cuda::{Cuda, Failure, Handle, out_value};
use super::session::Session;

/// This many batches are kept in the queue, so that the card still has work if the worker's thread is delayed.
const BATCHES_QUEUED: usize = 4;
/// A trial of the calibration takes about this long, which is well within one time slice.
const TRIAL_SECONDS: f64 = 300e-6;
/// A limiter puts events of its own around a kernel's first launches, so the calibration needs many trials.
const TRIALS: usize = 25;

/// Describes a number of equal kernels, which are launched one by one or as one graph.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Batch {
    /// The rounds of each kernel.
    pub rounds: u64,
    pub kernels: u32,
    pub as_graph: bool,
}

/// Launches one kernel, and returns the seconds between two events around it.
pub fn time_one(session: &mut Session, rounds: u64) -> Result<f64> {
    let (kernel, cuda) = (session.kernel()?, &session.cuda);
    let start = kernel.record_event(cuda)?;
    kernel.launch(cuda, rounds)?;
    Ok(seconds_between(cuda, start, kernel.record_event(cuda)?)?)
}

/// Returns how many rounds the card runs in a second.
///
/// The result is right even beside other tenants or under a limiter. Each trial fits in a time slice, only the
/// fastest trial counts, and the time of an empty kernel is subtracted.
pub fn rounds_per_second(session: &mut Session) -> Result<f64> {
    // The first pass guesses the length of a trial, and the second uses the speed that the first has measured.
    let (mut rounds, mut rate) = (20_000, 0.0);
    for _ in 0..2 {
        let seconds = fastest_trial(session, rounds, rounds / 3)? - fastest_trial(session, 0, rounds / 3)?;
        ensure!(seconds > 0.0, "the driver's events say that a kernel took no time");
        rate = rounds as f64 / seconds;
        rounds = (rate * TRIAL_SECONDS) as u64;
    }
    Ok(rate)
}

fn fastest_trial(session: &mut Session, rounds: u64, lead_rounds: u64) -> Result<f64> {
    let mut fastest = f64::MAX;
    for _ in 0..TRIALS {
        // The trial is queued while this kernel runs, so the host's time to launch it is not measured.
        session.kernel()?.launch(&session.cuda, lead_rounds)?;
        fastest = fastest.min(time_one(session, rounds)?);
    }
    Ok(fastest)
}

/// Runs batches back to back, and returns how many finish in a second after the warm-up.
pub fn batches_per_second(
    session: &mut Session,
    batch: Batch,
    warm_up: Duration,
    measuring: Duration,
) -> Result<f64> {
    let ends = batch_ends(session, batch, warm_up, measuring)?;
    Ok(match ends[..] {
        // Measuring from one batch's end to another's avoids counting a part of a batch.
        [first, .., last] => (ends.len() - 1) as f64 / (last - first),
        _ => ends.len() as f64 / measuring.as_secs_f64(),
    })
}

/// Runs batches back to back. For each that ends after the warm-up and within `measuring`, it returns the seconds
/// since the start.
pub fn batch_ends(
    session: &mut Session,
    batch: Batch,
    warm_up: Duration,
    measuring: Duration,
) -> Result<Vec<f64>> {
    let (kernel, cuda) = (session.kernel()?, &session.cuda);
    let graph =
        batch.as_graph.then(|| kernel.capture_graph(cuda, batch.rounds, batch.kernels)).transpose()?;

    let (began, start) = (Instant::now(), kernel.record_event(cuda)?);
    let mut events = Vec::new();
    while began.elapsed() < warm_up + measuring {
        match graph {
            Some(graph) => cuda.cuGraphLaunch(graph, kernel.stream)?,
            None => (0..batch.kernels).try_for_each(|_| kernel.launch(cuda, batch.rounds))?,
        }
        events.push(kernel.record_event(cuda)?);
        if let Some(oldest_queued) = events.len().checked_sub(BATCHES_QUEUED) {
            cuda.cuEventSynchronize(events[oldest_queued])?;
        }
    }

    let mut ends =
        events.into_iter().map(|end| seconds_between(cuda, start, end)).collect::<Result<Vec<_>, _>>()?;
    ends.retain(|end| (warm_up.as_secs_f64()..(warm_up + measuring).as_secs_f64()).contains(end));
    Ok(ends)
}

/// Waits for the `end` event, and returns the seconds from `start` to it.
fn seconds_between(cuda: &Cuda, start: Handle, end: Handle) -> Result<f64, Failure> {
    cuda.cuEventSynchronize(end)?;
    out_value(|milliseconds| cuda.cuEventElapsedTime(milliseconds, start, end)).map(|ms| f64::from(ms) / 1e3)
}
