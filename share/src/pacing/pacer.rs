//! Decides when one process's launches on one card may go, and learns from those that were timed.

use rustc_hash::FxHashMap;

use super::bill::{Bill, Turn};
use super::chooser::{Choice, Chooser};
use super::contention::{self, LOOKBACK};
use super::courtesy::Courtesy;
use super::price::{Company, Price, Timing};
use super::queue::{Queue, Timed, TimingId};
use super::spin::Spin;
use super::*;
use crate::Priority;

const MOST_KINDS: usize = 1 << 16;
/// A wait is cut into pieces, because a correction may shorten it.
const LONGEST_SLEEP: Nanos = 20 * MILLISECOND;
/// A wait for the card is bounded, because what runs there may itself be waiting for this launch.
const LONGEST_WAIT_FOR_CARD: Nanos = 250 * MILLISECOND;
const MOST_WAITS_FOR_A_PRICE: u8 = 4;
/// A longer queue would run past the share once the neighbours that hold it up have gone.
const LONGEST_QUEUE: Nanos = 100 * MILLISECOND;
/// Launches on different streams this close together go together, so that they still overlap.
const TOGETHER: Nanos = 200 * MICROSECOND;
const MOST_TOGETHER: usize = 16;
/// Every launch of this weight is timed.
const ALWAYS_TIMED: Nanos = 1250 * MICROSECOND;
/// A process is taken to want the card for this long after its work should have ended.
const LINGERING: Nanos = 3 * MILLISECOND;
/// Or for this long, once it has waited for that work and the end is certain.
const LINGERING_WHEN_DONE: Nanos = 400 * MICROSECOND;
/// A lease is short where its launches have to wait, or others must soon know of them.
const SHORT_LEASE: Nanos = 200 * MICROSECOND;
const LONG_LEASE: Nanos = 2 * MILLISECOND;

/// One process on one card.
pub struct Pacer<'a, K> {
    /// Whether processes without a notice are keeping the card busy.
    pub has_strangers: bool,
    /// Whether a neighbour waits on this process's notice.
    pub is_watched: bool,
    may_burst: bool,
    priority: Priority,
    notice: &'a Notice,
    bill: Bill<'a>,
    prices: FxHashMap<K, Price>,
    queue: Queue<K>,
    chooser: Chooser,
    courtesy: Courtesy,
    random: fastrand::Rng,
    /// The streams that have launched together since this instant.
    together: (Nanos, Vec<u64>),
    /// What is left of the latest lease.
    lease: Nanos,
    last_waited: Nanos,
    /// Whether the latest launch was over the share, and whether the next has had to wait for it.
    is_borrowing: bool,
    is_held_back: bool,
    /// When the program found its work done, if it has launched nothing since.
    done_at: Option<Nanos>,
}

impl<'a, K: Kind> Pacer<'a, K> {
    /// `seed` picks the launches to time.
    pub fn new(Terms { allowances, may_burst, priority, notice }: Terms<'a>, seed: u64) -> Self {
        Self {
            has_strangers: false,
            is_watched: false,
            may_burst,
            priority,
            notice,
            bill: Bill::new(allowances),
            prices: FxHashMap::default(),
            queue: Queue::default(),
            chooser: Chooser::default(),
            courtesy: Courtesy::default(),
            random: fastrand::Rng::with_seed(seed),
            together: (0, Vec::new()),
            lease: 0,
            last_waited: 0,
            is_borrowing: false,
            is_held_back: false,
            done_at: None,
        }
    }

    /// Changes the terms. Prices stay, and a debt stays with the allowance that it was charged to.
    pub fn set_terms(&mut self, Terms { allowances, may_burst, priority, notice }: Terms<'a>) {
        (self.may_burst, self.priority, self.notice) = (may_burst, priority, notice);
        self.bill.set_allowances(allowances);
    }

    /// The card time that has been charged since the last call. A refund comes off later charges.
    pub fn take_busy(&mut self) -> Nanos {
        self.bill.take_charged()
    }

    /// Charges a launch and lets it go, or says how long to wait before it asks again. `others` is
    /// called only for a burst or at low priority.
    pub fn admit(
        &mut self,
        now: Nanos,
        launch: &mut Launch<K>,
        others: impl Fn() -> Demand,
    ) -> Result<Admission, Nanos> {
        launch.is_held_back = false;
        self.wait_for_card(now, *launch).map_or(Ok(()), Err)?;
        // A timed run goes on as a lease would have, or its launches would overlap less than the rest.
        if self.chooser.is_in_run()
            && let Some(left) =
                self.prices.get(&launch.kind).and_then(|price| self.lease.checked_sub(price.weight()))
        {
            self.lease = left;
            return Ok(self.launch(now, *launch));
        }

        let (since, streams) = &self.together;
        let joins =
            now < since + TOGETHER && streams.len() < MOST_TOGETHER && !streams.contains(&launch.stream);
        let (in_debt, demand) = (self.bill.wait(now), std::cell::LazyCell::new(others));
        // A stranger cannot say when it wants the card.
        let may_borrow = self.may_burst && !self.has_strangers;
        if let Some(wait) = in_debt.filter(|_| !joins) {
            let shorter = match may_borrow {
                true => Courtesy::in_burst(
                    now,
                    self.queue.horizon(),
                    self.price_of(launch.kind).amount(),
                    *demand,
                ),
                false => self.wait_for_turn(now, launch),
            };
            if let Some(shorter) = shorter {
                (self.is_held_back, launch.is_held_back, self.last_waited) = (true, true, now);
                self.announce(now);
                return Err(wait.min(shorter).min(LONGEST_SLEEP));
            }
        }
        if self.priority == Priority::Low {
            launch.is_held_back = demand.urgent_until.is_some_and(|until| until > now);
            self.courtesy.at_low_priority(now, self.queue.horizon(), *demand).map_or(Ok(()), Err)?;
        }

        if !joins {
            self.together.0 = now;
            self.together.1.clear();
        }
        self.together.1.push(launch.stream);
        (self.is_borrowing, self.is_held_back) = (in_debt.is_some() && may_borrow, false);
        if self.is_borrowing {
            self.bill.forgive(now);
        }
        self.lease = self.lease_length(now, *launch);
        Ok(self.launch(now, *launch))
    }

    /// Without a price, or with a wrong one, a flood would queue seconds of work.
    fn wait_for_card(&mut self, now: Nanos, launch: Launch<K>) -> Option<Nanos> {
        let waited = now.saturating_sub(launch.asked);
        if !launch.can_collect || waited >= LONGEST_WAIT_FOR_CARD || !self.bill.is_limited() {
            return None;
        }
        if let Some(price) = self.awaited(launch.kind).and_then(|kind| self.prices.get_mut(&kind)) {
            price.waits = price.waits.saturating_add((waited == 0).into());
            return (price.waits <= MOST_WAITS_FOR_A_PRICE).then_some((waited / 16).max(50 * MICROSECOND));
        }
        let longest =
            self.bill.crowd_allowance(now).unwrap_or(LONGEST_QUEUE).max(2 * self.bill.longest_price);
        (self.queue.surely_queued() > longest).then_some(2 * MILLISECOND)
    }

    /// The kind, or else its family, if that has no price and its first timing is under way.
    fn awaited(&self, kind: K) -> Option<K> {
        let is_unpriced = |kind: &K| self.prices.get(kind).is_some_and(|price| !price.is_known());
        let is_timing =
            |awaited: &K| self.queue.is_timing(|timed| timed == *awaited || timed.family() == *awaited);
        [kind, kind.family()].into_iter().filter(is_unpriced).find(is_timing)
    }

    fn wait_for_turn(&mut self, now: Nanos, launch: &mut Launch<K>) -> Option<Nanos> {
        let price = self.price_of(launch.kind).amount();
        let turn = *launch.turn.get_or_insert_with(|| self.bill.take_turn(now, price));
        self.bill.wait_for(now, turn)
    }

    fn price_of(&self, kind: K) -> Price {
        let known = |kind| self.prices.get(&kind).filter(|price| price.is_known());
        known(kind).or_else(|| known(kind.family())).copied().unwrap_or_default()
    }

    fn lease_length(&mut self, now: Nanos, launch: Launch<K>) -> Nanos {
        let length = match self.priority {
            Priority::Normal if self.bill.has_savings(now) && !self.is_watched => LONG_LEASE,
            // Turns with a sibling's long kernels would otherwise leave short ones next to nothing.
            Priority::Normal if launch.turn.is_some() => {
                (self.bill.earned_in(now - launch.asked) * 2 / 3).clamp(SHORT_LEASE, 2 * LONG_LEASE)
            }
            _ => SHORT_LEASE,
        };
        self.random.u64(length / 2..length)
    }

    fn launch(
        &mut self,
        now: Nanos,
        Launch { kind, stream, turn, weight_leased, .. }: Launch<K>,
    ) -> Admission {
        if self.prices.len() >= MOST_KINDS {
            self.prices.clear();
        }
        let (price, own) = (self.price_of(kind), self.prices.entry(kind).or_default());
        let (is_new, is_known, had_waited) =
            (own.is_new(), own.is_known(), self.last_waited > own.last_launched);
        (own.launches, own.last_launched) = (own.launches.saturating_add(1), now);
        if !is_known {
            self.prices.entry(kind.family()).or_default();
        }
        let weight = price.weight();
        // For short kernels, which go on leases, the overlap is a part of the average.
        let joined = weight >= ALWAYS_TIMED && self.together.1.len() > 1;
        let amount = if joined { price.amount_joining() } else { price.amount() };
        self.book(now, amount, price.interval(), turn);

        let (is_sure, was_in_run) = (is_new || weight >= ALWAYS_TIMED, self.chooser.is_in_run());
        let choice = self.chooser.choose(now, stream, weight_leased + weight, is_sure, &mut self.random);
        let is_timed = choice != Choice::Untimed && self.queue.has_room();
        let span = (is_timed && (!is_known || weight >= LONG)).then(|| self.notice.open_span(now));
        if span.is_none() {
            self.notice.add_work(now, amount);
        }
        let is_lead_in = choice == Choice::LeadIn;
        let timed =
            Timed { kind, launched: now, price: amount, is_sure, is_lead_in, had_waited, joined, span };
        let timing = is_timed.then(|| self.queue.add_timed(timed));
        self.announce(now);

        let lease =
            Lease { length: self.lease, weight: (is_known && !is_sure).then_some(weight), price: amount };
        let is_in_run = self.chooser.is_in_run();
        Admission { timing, lease: (!is_in_run).then_some(lease), recalls_leases: is_in_run && !was_in_run }
    }

    /// Charges for launches that were made on a lease.
    pub fn report(&mut self, now: Nanos, cost: Nanos) {
        if cost > 0 {
            self.book(now, cost, cost, None);
            self.notice.add_work(now, cost);
        }
    }

    fn book(&mut self, now: Nanos, price: Nanos, interval: Nanos, turn: Option<Turn>) {
        self.bill.book(now, price, (now.max(self.queue.horizon()), interval), turn);
        self.queue.add_work(now, price);
        self.done_at = None;
    }

    fn announce(&self, now: Nanos) {
        // A neighbour that may burst must not take the delay that it causes for idle time.
        let horizon = if self.is_watched { self.queue.late_horizon() } else { self.queue.horizon() };
        let busy_until = match self.done_at {
            _ if self.is_held_back => horizon,
            Some(done_at) => horizon.max(done_at) + LINGERING_WHEN_DONE,
            None => horizon + LINGERING,
        };
        self.notice.announce(now, busy_until, if self.is_borrowing { 0 } else { busy_until });
    }

    /// Takes in when a timed launch began and ended.
    pub fn finish(&mut self, timing: TimingId, began: Nanos, ended: Nanos) {
        if let Some(Timed { span: Some(span), .. }) = self.queue.finish(timing, (began, ended.max(began))) {
            self.notice.close_span(span, ended);
        }
    }

    /// For a launch that could not be timed after all.
    pub fn abandon(&mut self, timing: TimingId) {
        if let Some(Timed { span: Some(span), launched, .. }) = self.queue.remove(timing) {
            self.notice.close_span(span, launched);
        }
    }

    /// For when every timing that has ended has just been given to [`Self::finish`].
    pub fn note_unfinished(&mut self, now: Nanos) {
        self.queue.note_unfinished(now);
        self.announce(now);
    }

    /// Whether neighbours stand back for this process, and so must hear when its work is done.
    pub fn is_awaited(&self) -> bool {
        self.is_watched || self.priority == Priority::High
    }

    /// For when the program has waited for the card, and its timings have been read.
    pub fn note_waited(&mut self, now: Nanos) {
        if !self.is_timing() {
            self.done_at = Some(now);
            self.announce(now);
        }
    }

    /// Whether this kind has never been launched.
    pub fn is_new(&self, kind: K) -> bool {
        !self.prices.contains_key(&kind)
    }

    /// Whether a timed launch is not known to have ended.
    pub fn is_timing(&self) -> bool {
        self.queue.has_unfinished()
    }

    /// Whether a launch of this kind waits for a first timing.
    pub fn lacks_price(&self, kind: K) -> bool {
        self.awaited(kind).is_some()
    }

    /// From when [`Self::learn`] needs the neighbours' histories, if there is anything to learn.
    pub fn history_needed(&self, now: Nanos, is_hurried: bool) -> Option<Nanos> {
        self.queue.earliest_ripe(now, is_hurried).map(|began| began.saturating_sub(LOOKBACK))
    }

    /// Learns from finished timings. Unless `is_hurried`, one is left until neighbours have had time to tell of it.
    pub fn learn(&mut self, now: Nanos, is_hurried: bool, neighbours: &[History]) {
        let Some(since) = self.history_needed(now, is_hurried) else { return };
        let own = neighbours
            .first()
            .map(|_| History::read(&self.notice.to_bytes(), now, since))
            .unwrap_or_default();
        let longest = neighbours.iter().map(|history| history.longest_launch(now)).max().unwrap_or(0);
        while let Some((timed, ran, part_alone)) = self.queue.take_ripe(now, is_hurried) {
            let split = contention::split(ran, &own, neighbours);
            if split.most_taken > 0 {
                self.bill.note_crowd(now, longest);
            }
            let Timed { had_waited, joined, .. } = timed;
            if !timed.is_lead_in {
                self.reprice(
                    now,
                    timed,
                    ran,
                    Timing { interval: ran.1 - ran.0, split, part_alone, had_waited, joined },
                );
            }
        }
    }

    fn reprice(&mut self, now: Nanos, timed: Timed<K>, ran: (Nanos, Nanos), timing: Timing) {
        let company = match self.bill.crowd_allowance(now) {
            _ if self.has_strangers => Company::Strangers,
            Some(_) => Company::Neighbours,
            None => Company::Nobody,
        };
        let Some(price) = self.prices.get_mut(&timed.kind) else { return };
        let before = *price;
        let (cost, price) = (price.learn(timing, company), *price);
        if !before.is_known() && timed.kind.family() != timed.kind {
            self.prices.entry(timed.kind.family()).or_default().learn(timing, company);
        }
        if price.spin.is_believed() {
            if !before.spin.is_believed() {
                self.bill.forgive(now);
            }
            self.bill.note_spin(timed.launched, timing.split.own.saturating_sub(cost));
        } else if timed.is_sure {
            let at_once = if before.is_known() { 0 } else { price.amount() };
            self.bill.correct(now, ran, cost as i64 - timed.price as i64, at_once);
        }
    }

    /// Says that a kind of launch waits on the card for its peers. That wait is never charged.
    pub fn expect_spin(&mut self, kind: K) {
        self.prices.entry(kind).or_default().spin = Spin::Certain;
    }

    /// Corrects the charges with one of the driver's samples.
    pub fn settle(&mut self, now: Nanos, sample: Sample) {
        self.bill.settle(now, sample, self.has_strangers);
        // With no prices there is nothing to add a surcharge to.
        if !self.is_timing() && !self.prices.values().any(Price::is_known) {
            self.pay_up(now);
        }
    }

    /// Charges all that is owed, as a process must before it ends.
    pub fn pay_up(&mut self, now: Nanos) {
        self.bill.pay_up(now);
    }

    /// Forgets prices whose handles the driver may now give to other code.
    pub fn forget(&mut self, is_stale: impl Fn(&K) -> bool) {
        self.prices.retain(|kind, _| !is_stale(kind));
    }
}
