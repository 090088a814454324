//! Counts the steps of a replay and their latencies, and turns the counts into rates and percentiles.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// Holds what a replay did in one period. The percentiles are `None` if no step ended in that period.
#[derive(Serialize, Deserialize)]
pub struct Figures {
    pub seconds: f64,
    pub steps: u64,
    pub steps_per_second: f64,
    /// The recorded time of the kernels and graphs that were run, as a percentage of the period.
    pub card_percent: f64,
    /// The median time from a step's start to its end. The next two fields are percentiles of the same time.
    pub p50_ms: Option<f64>,
    pub p75_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    /// For a server, the 99th percentile of the time from a request's arrival to the end of its step.
    pub p99_with_queue_ms: Option<f64>,
}

/// Collects the steps of one period.
pub struct Tally {
    pub began: Instant,
    card_time: Duration,
    steps: Histogram,
    requests: Histogram,
}

impl Tally {
    pub fn new(began: Instant) -> Self {
        Self { began, card_time: Duration::ZERO, steps: Histogram::default(), requests: Histogram::default() }
    }

    /// Counts a step that took `step` on the host's clock. For a server, `since_arrival` also includes the request's
    /// time in the queue.
    pub fn add(&mut self, card_time: Duration, step: Duration, since_arrival: Option<Duration>) {
        self.card_time += card_time;
        self.steps.add(step);
        if let Some(time) = since_arrival {
            self.requests.add(time);
        }
    }

    /// Returns the figures for the period that ends at `now`.
    pub fn figures(&self, now: Instant) -> Figures {
        let (seconds, steps) = ((now - self.began).as_secs_f64(), self.steps.count());
        Figures {
            seconds,
            steps,
            steps_per_second: steps as f64 / seconds,
            card_percent: 100.0 * self.card_time.as_secs_f64() / seconds,
            p50_ms: self.steps.percentile_ms(50),
            p75_ms: self.steps.percentile_ms(75),
            p99_ms: self.steps.percentile_ms(99),
            p99_with_queue_ms: self.requests.percentile_ms(99),
        }
    }
}

/// Counts durations in microseconds. It keeps four significant digits, so that it stays small in a run of many days.
#[derive(Default)]
struct Histogram(BTreeMap<u128, u64>);

impl Histogram {
    fn add(&mut self, time: Duration) {
        let microseconds = time.as_micros();
        let unit = 10_u128.pow(microseconds.max(1).ilog10().saturating_sub(3));
        *self.0.entry(microseconds / unit * unit).or_default() += 1;
    }

    fn count(&self) -> u64 {
        self.0.values().sum()
    }

    /// Returns a percentile by the nearest-rank method.
    fn percentile_ms(&self, percent: u64) -> Option<f64> {
        let (rank, mut seen) = ((self.count() * percent).div_ceil(100), 0);
        let (&microseconds, _) = self.0.iter().find(|&(_, count)| {
            seen += count;
            seen >= rank
        })?;
        Some(microseconds as f64 / 1e3)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_cover_the_period_and_percentiles_are_nearest_ranks() {
        let began = Instant::now();
        let (mut tally, end) = (Tally::new(began), began + Duration::from_secs(4));
        assert_eq!(tally.figures(end).p99_ms, None);
        for step in 1..=200 {
            tally.add(Duration::from_millis(6), Duration::from_micros(step * 1001), None);
        }
        let figures = tally.figures(end);
        assert_eq!((figures.steps_per_second, figures.card_percent), (50.0, 30.0));
        assert_eq!(
            [figures.p50_ms, figures.p99_ms, figures.p99_with_queue_ms],
            [Some(100.1), Some(198.1), None]
        );
    }
}
