//! What one process is charged on one card: prices first, and corrections later.

use super::meter::Meter;
use super::{Allowance, LATELY, LONG, MILLISECOND, Nanos, SECOND, Sample};

/// What an idle tenant saves.
const MOST_SAVED: Nanos = 50 * MILLISECOND;
/// Among busy neighbours it is this, and enough to make up for their longest launch.
const MOST_SAVED_IN_A_CROWD: Nanos = 15 * MILLISECOND;
/// How far the driver's samples may differ from the charges before they are believed.
const SLACK: Nanos = 10 * MILLISECOND;
/// A spin is evened out over this long, which is well over the time that its timing takes to arrive.
const SPIN_SMOOTHING: Nanos = 100 * MILLISECOND;
/// For this long after a spin, the driver's samples may include it, and are not billed.
const SPIN_MEMORY: Nanos = 4 * SECOND;

/// A launch's place among those of its tenant that are waiting.
#[derive(Clone, Copy)]
pub struct Turn {
    comes: Nanos,
    paid: Nanos,
}

#[derive(Default)]
pub struct Bill<'a> {
    allowances: Vec<Allowance<'a>>,
    meter: Meter,
    /// Corrections that are still to be charged, or refunded if negative.
    arrears: i64,
    /// What has been charged, less what has been taken for the counters.
    charged: i64,
    /// Of recent launches.
    pub longest_price: Nanos,
    /// When neighbours were last seen on the card, and the longest of their recent launches.
    crowd: Option<(Nanos, Nanos)>,
    last_spin: Option<Nanos>,
}

impl<'a> Bill<'a> {
    pub fn new(allowances: Vec<Allowance<'a>>) -> Self {
        Self { allowances, ..Self::default() }
    }

    pub fn set_allowances(&mut self, allowances: Vec<Allowance<'a>>) {
        self.allowances = allowances;
    }

    pub fn take_charged(&mut self) -> Nanos {
        let taken = self.charged.max(0);
        self.charged -= taken;
        taken as Nanos
    }

    pub fn is_limited(&self) -> bool {
        !self.allowances.is_empty()
    }

    /// How long until the debt allows a launch, if it does not now.
    pub fn wait(&self, now: Nanos) -> Option<Nanos> {
        self.allowances.iter().map(|allowance| allowance.wait(now)).max().filter(|&wait| wait > 0)
    }

    /// A launch pays before it waits, so that the tenant's processes go in turn, whatever their kernels.
    pub fn take_turn(&mut self, now: Nanos, price: Nanos) -> Turn {
        let turn = Turn {
            comes: now + self.wait(now).unwrap_or(0),
            paid: (price as f64 * self.meter.scale()) as Nanos,
        };
        self.charge(now, turn.paid as i64);
        turn
    }

    /// A refund since it was taken brings a turn forward.
    pub fn wait_for(&self, now: Nanos, Turn { comes, paid }: Turn) -> Option<Nanos> {
        let ahead =
            self.allowances.iter().map(|allowance| allowance.wait(now + allowance.time_to_earn(paid))).max();
        Some(comes.saturating_sub(now).min(ahead?)).filter(|&wait| wait > 0)
    }

    pub fn has_savings(&self, now: Nanos) -> bool {
        self.allowances.iter().all(|allowance| allowance.has_savings(now))
    }

    pub fn earned_in(&self, wall_time: Nanos) -> Nanos {
        self.allowances.iter().map(|allowance| allowance.earned_in(wall_time)).min().unwrap_or(0)
    }

    pub fn forgive(&self, now: Nanos) {
        self.allowances.iter().for_each(|allowance| allowance.forgive(now));
    }

    /// Charges for work that should run for `interval` from `start`. Arrears come as a surcharge, so
    /// that they slow the process evenly.
    pub fn book(&mut self, now: Nanos, price: Nanos, (start, interval): (Nanos, Nanos), turn: Option<Turn>) {
        let charge = self.meter.book(start, price, interval) as i64;
        let instalment = self.arrears.clamp(-charge / 2, charge);
        self.arrears -= instalment;
        self.charge(now, charge + instalment - turn.map_or(0, |turn| turn.paid as i64));
        self.longest_price = price.max(self.longest_price - self.longest_price / 64);
    }

    /// Corrects the price of what has run. Up to `at_once` of it is not left for later launches.
    pub fn correct(&mut self, now: Nanos, ran: (Nanos, Nanos), change: i64, at_once: Nanos) {
        let late = self.meter.book_late(ran, change);
        let due = late.clamp(0, at_once as i64);
        self.charge(now, due);
        self.owe(now, late - due);
    }

    /// For a launch that waited on the card for its peer. Starting later by some of that brings the two into step.
    pub fn note_spin(&mut self, launched: Nanos, spin: Nanos) {
        let since = launched.saturating_sub(self.last_spin.replace(launched).unwrap_or(0));
        let delay = spin.min(LATELY) * since.min(SPIN_SMOOTHING) / SPIN_SMOOTHING / 2;
        self.allowances.iter().for_each(|allowance| allowance.delay(delay));
        self.arrears = 0;
        self.meter.trust_prices();
    }

    /// Beside strangers the prices are far out, so the sample is believed as it is.
    pub fn settle(&mut self, now: Nanos, sample: Sample, has_strangers: bool) {
        let slack = (self.longest_price + SLACK) as i64;
        let queued = self.crowd_allowance(now).unwrap_or(0).max(2 * self.longest_price) as i64;
        if has_strangers {
            self.meter.assume_period_if_unseen();
        }
        let correction =
            self.meter.settle(sample, if has_strangers { 0..=0 } else { -slack - queued..=slack });
        match self.last_spin {
            Some(spin) if now < spin + SPIN_MEMORY => self.meter.trust_prices(),
            _ => self.owe(now, correction),
        }
    }

    pub fn pay_up(&mut self, now: Nanos) {
        let arrears = std::mem::take(&mut self.arrears);
        self.charge(now, arrears);
    }

    pub fn note_crowd(&mut self, now: Nanos, longest_launch: Nanos) {
        let known = self.crowds_longest(now).unwrap_or(0);
        self.crowd = Some((now, longest_launch.max(known - known / 64).min(LATELY)));
    }

    /// How far behind a process may fall and still catch up, if neighbours have lately been on the card.
    pub fn crowd_allowance(&self, now: Nanos) -> Option<Nanos> {
        self.crowds_longest(now).map(|longest| MOST_SAVED_IN_A_CROWD + longest / 4)
    }

    fn crowds_longest(&self, now: Nanos) -> Option<Nanos> {
        self.crowd.filter(|&(seen, _)| now < seen + LATELY).map(|(_, longest)| longest)
    }

    fn charge(&mut self, now: Nanos, card_time: i64) {
        self.charged = self.charged.saturating_add(card_time);
        let most_saved = self.crowd_allowance(now).unwrap_or(MOST_SAVED);
        self.allowances.iter().for_each(|allowance| allowance.charge(now, card_time, most_saved));
    }

    /// A refund for a long launch comes at once, since the next may be far off.
    fn owe(&mut self, now: Nanos, card_time: i64) {
        let most = SECOND.max(4 * self.longest_price) as i64;
        self.arrears = (self.arrears + card_time).clamp(-most, most);
        if self.arrears < 0 && self.longest_price > LONG {
            self.pay_up(now);
        }
    }
}
