//! Measures how much card time processes receive, from the simulated card's side.
//!
//! A stalled process launches nothing, and may hold up its neighbours too. So a lower bound applies only to the
//! fraction of the time in which no process on the card was stalled. An upper bound needs no such correction,
//! unless the tenant is allowed to use time that others leave idle.

use std::thread::sleep;
use std::time::Duration;

use aliquot_simulator::CardReport;

use crate::machine::TestMachine;
use crate::progress::{ProgressClock, eventually};

/// How many percentage points a share may be missed by on the wall clock. Credit and a long kernel at either end of a
/// short measurement account for most of that. A tenant that is not limited misses by far more.
pub const SHARE_MARGIN: f64 = 6.0;
/// How long the limiter is given to time its kernels and to use up its credit.
const SETTLING: Duration = Duration::from_millis(1500);
const MEASURING: Duration = Duration::from_secs(3);

/// The use of a machine's cards over one span of time.
pub struct CardTime<'a> {
    machine: &'a TestMachine,
    cards: Vec<CardSpan>,
}

/// The use of one card over that span.
struct CardSpan {
    before: CardReport,
    after: CardReport,
    unstalled_fraction: f64,
}

impl<'a> CardTime<'a> {
    /// Lets the running work settle, and then measures it for three seconds.
    pub fn measure(machine: &'a TestMachine) -> Self {
        sleep(SETTLING);
        Self::during(machine, || sleep(MEASURING))
    }

    /// Measures while `action` runs.
    pub fn during(machine: &'a TestMachine, action: impl FnOnce()) -> Self {
        let pids = |card: &CardReport| Vec::from_iter(card.processes.iter().filter_map(|it| it.pid));
        let clocks = Vec::from_iter(machine.cards().iter().map(|card| ProgressClock::start(&pids(card))));
        let before = machine.cards();
        action();
        let spans =
            before.into_iter().zip(machine.cards()).zip(clocks).map(|((before, after), mut clock)| {
                CardSpan { before, after, unstalled_fraction: clock.unstalled_fraction() }
            });
        Self { machine, cards: spans.collect() }
    }

    /// Returns the percentage of a card's time that these processes received together.
    pub fn percent(&self, pids: &[u32]) -> f64 {
        let on_all_cards =
            |&pid| self.cards.iter().map(move |card| card.after.busy_percent_since(&card.before, pid));
        pids.iter().flat_map(on_all_cards).sum()
    }

    /// Returns the fraction of the span in which neither these processes nor their neighbours were stalled.
    pub fn unstalled_fraction(&self, pids: &[u32]) -> f64 {
        let is_used = |card: &&CardSpan| pids.iter().any(|&pid| card.after.process(pid).is_some());
        self.cards.iter().filter(is_used).map(|card| card.unstalled_fraction).fold(1.0, f64::min)
    }

    /// Checks that these processes received `share` percent, give or take [`SHARE_MARGIN`].
    #[track_caller]
    pub fn assert_share(&self, name: &str, pids: &[u32], share: f64) {
        self.assert_at_most(name, pids, share + SHARE_MARGIN);
        // Half of a small share is required, or the margin would let a tenant pass that gets next to nothing.
        self.assert_at_least(name, pids, (share - SHARE_MARGIN).max(share / 2.0));
    }

    /// Checks that these processes received no more than `most` percent.
    #[track_caller]
    pub fn assert_at_most(&self, name: &str, pids: &[u32], most: f64) {
        let received = self.percent(pids);
        assert!(received <= most, "{name} received {received:.1}% of the card, and may have {most:.1}%");
    }

    /// Checks that these processes received no more than `most` percent, apart from the time that a stalled
    /// neighbour left idle. It is for tenants that have burst or low priority.
    #[track_caller]
    pub fn assert_at_most_plus_idle_time(&self, name: &str, pids: &[u32], most: f64) {
        let unstalled = self.unstalled_fraction(pids);
        self.assert_at_most(name, pids, most * unstalled + 100.0 * (1.0 - unstalled));
    }

    /// Checks that these processes received `least` percent of the unstalled time, and that they are still running
    /// kernels. The second check catches a tenant that is blocked for good, however busy the host is.
    #[track_caller]
    pub fn assert_at_least(&self, name: &str, pids: &[u32], least: f64) {
        let (received, unstalled) = (self.percent(pids), self.unstalled_fraction(pids));
        let figures = format!(
            "{name} received {received:.1}% of the card, and is due {least:.1}% of the {:.0}% without stalls",
            100.0 * unstalled
        );
        println!("{figures}");
        assert!(received >= least * unstalled, "{figures}");

        eventually(&format!("{name} runs another kernel"), || {
            let has_run = |(now, span): (&CardReport, &CardSpan)| {
                pids.iter().any(|&pid| now.busy_percent_since(&span.after, pid) > 0.0)
            };
            self.machine.cards().iter().zip(&self.cards).any(has_run)
        });
    }
}

/// Measures the running work, and checks each group of processes against its share. A group is a name, its PIDs and
/// its share in percent.
#[track_caller]
pub fn assert_shares(machine: &TestMachine, groups: &[(&str, Vec<u32>, f64)]) {
    let card_time = CardTime::measure(machine);
    for (name, pids, share) in groups {
        card_time.assert_share(name, pids, *share);
    }
}
