//! Models how NVML reports utilisation: late, in whole percentages, and through slow calls.
//!
//! The simulated `libnvidia-ml.so.1` answers from these methods of [`Session`]. Each card counts the slow calls,
//! so that a test can check how often a program polls.

use crate::clock::Nanos;
use crate::scheduler::PERIODS_KEPT;
use crate::session::Session;

/// Unless samples are averaged, NVML reports a process only if it was busy in this many latest periods.
const PERIODS_REPORTED: usize = 2;
/// An averaged sample covers at most this many periods. The other kept periods may be too recent to be visible.
const PERIODS_AVERAGED: usize = PERIODS_KEPT - 8;

/// Holds NVML's figure for one process's use of a card.
#[derive(Clone, Copy, Debug)]
pub struct UtilisationSample {
    /// The end of the process's latest busy period, in microseconds of Unix time.
    pub timestamp_us: u64,
    /// The busy time as a whole percentage.
    pub percent: u32,
}

impl Session<'_> {
    /// Counts a call for samples, and delays the caller by its cost.
    ///
    /// Such a call holds the driver's lock, so it waits for earlier ones, and allocations wait for it.
    pub fn call_for_samples(&mut self, card: usize) {
        self.state.cards[card].sample_calls += 1;
        if self.settings.has_samples() {
            let start = self.now().max(self.state.driver_locked_until);
            self.state.driver_locked_until = start + self.settings.sample_call_us * 1000;
            self.wait_for_driver_lock();
        }
    }

    /// Counts a call for a list of processes, and delays the caller by its cost.
    pub fn call_for_process_list(&mut self, card: usize) {
        self.state.cards[card].process_list_calls += 1;
        self.delay.until = self.now() + self.settings.list_call_us * 1000;
    }

    /// Returns the card's busy percentage in the latest visible period.
    pub fn utilisation(&self, card: usize) -> u32 {
        self.whole_percent(self.state.cards[card].history.busy_in(self.latest_visible_period()))
    }

    /// Returns a process's sample, or `None` if it has been idle in the periods that ended after `after_us`.
    pub fn sample(&self, card: usize, host_pid: u32, after_us: u64) -> Option<UtilisationSample> {
        let settings = self.settings;
        let end_us = |period| (self.state.epoch + (period + 1) * settings.sample_period()) / 1000;
        let busy_in = |period| -> Nanos {
            if !settings.true_samples {
                return self.state.cards[card].busy_attributed_to(host_pid, period);
            }
            let owned = self.contexts_on(card).filter(|(_, context)| context.owner == host_pid);
            owned.map(|(_, context)| context.history.busy_in(period)).sum()
        };
        // These are the periods that the caller has not seen yet, newest first.
        let unseen: Vec<_> = (0..=self.latest_visible_period())
            .rev()
            .take(PERIODS_AVERAGED)
            .take_while(|&period| end_us(period) > after_us)
            .collect();

        let searched = if settings.averaged_samples { PERIODS_AVERAGED } else { PERIODS_REPORTED };
        let latest_busy =
            *unseen.iter().take(searched).find(|&&period| self.whole_percent(busy_in(period)) > 0)?;
        let covered = if settings.averaged_samples { &unseen[..] } else { &[latest_busy] };
        let mean = covered.iter().map(|&period| busy_in(period)).sum::<Nanos>() / covered.len() as Nanos;
        Some(UtilisationSample { timestamp_us: end_us(latest_busy), percent: self.whole_percent(mean) })
    }

    /// Returns the number of the latest period that ended at least the sample lag ago.
    fn latest_visible_period(&self) -> u64 {
        let visible_until = self.now().saturating_sub(self.settings.sample_lag_ms * 1_000_000);
        (visible_until / self.settings.sample_period()).saturating_sub(1)
    }

    /// Converts the busy time of one period to a rounded percentage.
    fn whole_percent(&self, busy: Nanos) -> u32 {
        (100.0 * busy as f64 / self.settings.sample_period() as f64).round() as u32
    }
}
