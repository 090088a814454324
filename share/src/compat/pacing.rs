//! The limiter's interface in the first release, as aliases and thin wrappers around [`crate::limiter`]. Other crates
//! see this module as `aliquot_share::pacing`. Nothing in this repository uses it.

#![allow(deprecated, reason = "the wrappers name each other")]

use std::hash::{BuildHasher, Hash};

use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::Priority;
pub use crate::limiter::{
    ActivityRecord as Notice, Demand, Heading, History, Identity, TimingId, TokenBucket as Allowance,
};
use crate::limiter::{
    CardReading, Host, LaunchKey, Limiter, LimiterConfig, Peer, Qos, Ran, Request, Spent, Step,
};
pub use crate::time::{MICROSECOND, MILLISECOND, Nanos, SECOND};

impl Allowance<'_> {
    /// An earlier name for [`Self::has_credit`].
    #[deprecated(note = "use `has_credit`")]
    pub fn has_savings(self, now: Nanos) -> bool {
        self.has_credit(now)
    }

    /// An earlier name for [`Self::cap_debt`].
    #[deprecated(note = "use `cap_debt`")]
    pub fn forgive(self, now: Nanos) {
        self.cap_debt(now);
    }
}

/// Identifies a kind of launch. Launches of one kind are expected to take about the same time.
pub trait Kind: Copy + Eq + Hash {
    /// Returns a value that is the same for all kinds that run the same code.
    fn family(self) -> Self;
}

/// The limits of a process on one card.
pub struct Terms<'a> {
    /// The token buckets, which must all allow a launch. With none, launches are only published.
    pub allowances: Vec<Allowance<'a>>,
    /// Whether it may take time that others leave idle.
    pub may_burst: bool,
    /// Whether the process yields to others, or others yield to it.
    pub priority: Priority,
    /// The record in which the process tells its neighbours about its work.
    pub notice: &'a Notice,
}

impl<'a> From<Terms<'a>> for LimiterConfig<'a> {
    fn from(Terms { allowances, may_burst, priority, notice }: Terms<'a>) -> Self {
        let qos = Qos { burst: may_burst, priority };
        Self {
            is_booked: !allowances.is_empty(),
            buckets: allowances,
            qos,
            record: notice,
            extension: None,
            is_traced: false,
        }
    }
}

/// A launch that asks to go. The same value is passed again after each wait.
#[derive(Clone, Copy)]
pub struct Launch<K> {
    kind: K,
    stream: u64,
    request: Option<Request>,
    /// How much of a lease its thread has used since it last asked.
    pub weight_leased: Nanos,
    /// False while timings cannot be read, as during a capture.
    pub can_collect: bool,
    /// Whether the wait that it was last given is for its share or its priority, and not for the card.
    pub is_held_back: bool,
}

impl<K> Launch<K> {
    /// `stream` tells the process's streams apart.
    pub fn new(_now: Nanos, kind: K, stream: u64) -> Self {
        Self { kind, stream, request: None, weight_leased: 0, can_collect: true, is_held_back: false }
    }
}

/// A launch may go.
#[derive(Clone, Copy, Debug)]
pub struct Admission {
    /// If this is set, the launch must be timed, and then passed to [`Pacer::finish`] or [`Pacer::abandon`].
    pub timing: Option<TimingId>,
    /// If this is set, the thread need not ask before its next launches.
    pub lease: Option<Lease>,
    /// Whether every thread must give up its lease.
    pub recalls_leases: bool,
}

/// A thread's permission to launch without asking. It must pass what it launches to [`Pacer::report`] later.
#[derive(Clone, Copy, Debug)]
pub struct Lease {
    /// The weight that may be launched, of all kinds together.
    pub length: Nanos,
    /// What a launch of this kind uses up, unless it must always ask.
    pub weight: Option<Nanos>,
    /// What a launch of this kind costs.
    pub price: Nanos,
}

impl Lease {
    /// The lease of a process that has no limit.
    pub const ENDLESS: Self = Self { length: 0, weight: Some(0), price: 0 };
}

/// The driver's report of how busy a process kept the card over one period.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// The driver's timestamp.
    pub stamp: Nanos,
    /// When the period ended, on the caller's clock.
    pub ended: Nanos,
    /// Busy time in percent.
    pub percent: u32,
    /// The longest the caller went without asking since the sample before.
    pub longest_unwatched: Nanos,
}

/// The input that the caller has given to a [`Pacer`]. It serves as the limiter's [`Host`].
#[derive(Default)]
struct Told {
    now: Nanos,
    finished: Mutex<Vec<(TimingId, Option<Ran>)>>,
    others: Demand,
    reading: CardReading,
    has_recalled: Mutex<bool>,
}

impl Host for Told {
    fn now(&self) -> Nanos {
        self.now
    }

    fn recall_budgets(&self) {
        *self.has_recalled.lock() = true;
    }

    fn finished_timings(&self) -> Option<Vec<(TimingId, Option<Ran>)>> {
        Some(std::mem::take(&mut self.finished.lock()))
    }

    fn peers(&self, _rescan: bool) -> Vec<Peer> {
        vec![Peer::new(Heading::with_demand(self.now, self.others), &[], self.now)]
    }

    fn read_card(&self, _managed: usize) -> CardReading {
        self.reading.clone()
    }

    fn identity(&self) -> Option<Identity> {
        None
    }

    fn is_collective(&self, _code: usize) -> bool {
        false
    }
}

/// The limiter of one process on one card. It takes no turns, because a version 1 record has no fields for them.
#[deprecated(note = "the shim's own interface is `limiter::Limiter`")]
pub struct Pacer<'a, K> {
    /// Whether unmanaged processes are keeping the card busy.
    pub has_strangers: bool,
    /// Whether a neighbour is waiting for this process's work to end.
    pub is_watched: bool,
    limiter: Limiter<'a>,
    told: Told,
    kinds: FxHashMap<K, bool>,
    /// The neighbours' demand is needed only for a burst or at low priority.
    qos: Qos,
    has_neighbours: bool,
    next_tick: Nanos,
    /// Timings that were abandoned before any was finished, or `None` once one has been.
    abandoned: Option<u32>,
}

fn key_of<K: Kind>(kind: K) -> LaunchKey {
    LaunchKey {
        code: FxBuildHasher.hash_one(kind.family()) as usize,
        variant: Some(FxBuildHasher.hash_one(kind)),
    }
}

impl<'a, K: Kind> Pacer<'a, K> {
    /// `seed` picks the launches to time.
    pub fn new(terms: Terms<'a>, seed: u64) -> Self {
        let config = LimiterConfig::from(terms);
        Self {
            has_strangers: false,
            is_watched: false,
            qos: config.qos,
            limiter: Limiter::new(config, seed),
            told: Told::default(),
            kinds: FxHashMap::default(),
            has_neighbours: false,
            next_tick: 0,
            abandoned: Some(0),
        }
    }

    /// Changes the terms. Estimates stay.
    pub fn set_terms(&mut self, terms: Terms<'a>) {
        let config = LimiterConfig::from(terms);
        self.qos = config.qos;
        self.limiter.reconfigure(config);
    }

    /// The card time that has been charged since the last call.
    pub fn take_busy(&mut self) -> Nanos {
        self.limiter.take_busy()
    }

    /// Charges a launch and lets it go, or says how long to wait before it asks again. `others` is
    /// called only for a burst or at low priority.
    pub fn admit(
        &mut self,
        now: Nanos,
        launch: &mut Launch<K>,
        others: impl Fn() -> Demand,
    ) -> Result<Admission, Nanos> {
        if self.qos.burst || self.qos.priority == Priority::Low {
            self.told.others = others();
        }
        self.note_unfinished(now);
        let spent = Spent { weight: launch.weight_leased, ..Spent::default() };
        let request = launch.request.get_or_insert(Request::new(key_of(launch.kind), launch.stream, spent));
        request.can_collect = launch.can_collect;
        let step = self.limiter.admit(&self.told, request);
        launch.is_held_back = matches!(step, Step::Wait { reason, .. } if reason.is_throttle());
        if self.kinds.len() >= crate::limiter::MAX_KEYS {
            self.forget(|_| true);
        }
        self.kinds
            .insert(launch.kind, matches!(step, Step::Wait { reason: crate::limiter::Reason::Estimate, .. }));
        match step {
            Step::Wait { length, marker, .. } => {
                marker.into_iter().for_each(|marker| self.limiter.abandon(marker, false));
                Err(length)
            }
            Step::Go(crate::limiter::Admission { timing, grant }) => Ok(Admission {
                timing,
                lease: Some(Lease { length: grant.batch, weight: grant.weight, price: grant.cost }),
                recalls_leases: std::mem::take(self.told.has_recalled.get_mut()),
            }),
        }
    }

    /// Charges for launches that were made on a lease.
    pub fn report(&mut self, now: Nanos, cost: Nanos) {
        self.limiter.report(now, Spent { since: now, weight: cost, cost, launches: cost.min(1) });
    }

    /// Takes in when a timed launch began and ended.
    pub fn finish(&mut self, timing: TimingId, began: Nanos, ended: Nanos) {
        self.abandoned = None;
        self.told
            .finished
            .get_mut()
            .push((timing, Some(Ran { span: (began, ended.max(began)), was_idle: false })));
    }

    /// Gives up on a timing that could not be made.
    pub fn abandon(&mut self, timing: TimingId) {
        self.abandoned = self.abandoned.map(|count| count.saturating_add(1));
        self.limiter.abandon(timing, self.abandoned >= Some(crate::limiter::tuning::IN_A_ROW));
    }

    /// Must be called just after every finished timing has been passed to [`Self::finish`].
    pub fn note_unfinished(&mut self, now: Nanos) {
        self.told.now = now;
        let others = usize::from(self.has_strangers || self.has_neighbours);
        self.told.reading.listed = Some(1 + others);
        self.told.reading.sampled = self.has_strangers.then(|| vec![u32::MAX, u32::MAX - 1, u32::MAX - 2]);
        if now < self.next_tick {
            return self.limiter.catch_up(&self.told, false);
        }
        self.next_tick = now + self.limiter.tick(&self.told);
    }

    /// Whether neighbours yield to this process, and so must hear when its work is done.
    pub fn is_awaited(&self) -> bool {
        self.is_watched || self.qos.priority == Priority::High
    }

    /// Must be called after the program has waited for the card and its timings have been read.
    pub fn note_waited(&mut self, now: Nanos) {
        self.told.now = now;
        self.limiter.note_synchronized(&self.told, Spent::default(), crate::limiter::Awaited::Context);
    }

    /// Whether this kind has never been launched.
    pub fn is_new(&self, kind: K) -> bool {
        !self.kinds.contains_key(&kind)
    }

    /// Whether a timed launch is not known to have ended.
    pub fn is_timing(&self) -> bool {
        self.limiter.has_work()
    }

    /// Whether a launch of this kind waits for a first timing.
    pub fn lacks_price(&self, kind: K) -> bool {
        self.kinds.get(&kind) == Some(&true)
    }

    /// From when [`Self::learn`] needs the neighbours' histories.
    pub fn history_needed(&self, now: Nanos, _is_hurried: bool) -> Option<Nanos> {
        Some(now.saturating_sub(SECOND))
    }

    /// Learns from finished timings. They count as shared for as long as a neighbour's history has work in it.
    pub fn learn(&mut self, now: Nanos, _is_hurried: bool, neighbours: &[History]) {
        self.has_neighbours = neighbours.iter().any(|history| !history.is_empty());
        self.note_unfinished(now);
    }

    /// Says that a kind of launch waits on the card for its peers. That wait is never charged.
    pub fn expect_spin(&mut self, kind: K) {
        self.limiter.expect_collective(key_of(kind).code);
    }

    /// Takes in one of the driver's samples. It counts only while the process is alone on the card.
    pub fn settle(&mut self, now: Nanos, sample: Sample) {
        self.told.reading.utilisation = Some(sample.percent.min(100));
        self.note_unfinished(now);
    }

    /// Charges all that is owed, as a process must before it ends.
    pub fn pay_up(&mut self, now: Nanos) {
        self.told.now = now;
        self.limiter.flush(&self.told);
    }

    /// Forgets estimates whose handles the driver may now give to other code.
    pub fn forget(&mut self, is_stale: impl Fn(&K) -> bool) {
        let stale = FxHashSet::from_iter(
            self.kinds.extract_if(|kind, _| is_stale(kind)).map(|(kind, _)| key_of(kind)),
        );
        self.limiter.forget(|key| stale.contains(key));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;

    use super::*;

    impl Kind for u8 {
        fn family(self) -> Self {
            0
        }
    }

    #[test]
    fn a_program_written_for_the_first_release_is_still_held_to_its_share() {
        let (debt, notice) = (AtomicU64::new(0), Box::<Notice>::default());
        let allowances = vec![Allowance::new(&debt, "30".parse().unwrap())];
        let mut pacer = Pacer::new(
            Terms { allowances, may_burst: false, priority: Priority::Normal, notice: &notice },
            1,
        );
        let (mut now, mut launches) = (100 * SECOND, 0);
        while now < 110 * SECOND {
            let mut launch = Launch::new(now, 1_u8, 0);
            let admission = loop {
                match pacer.admit(now, &mut launch, Demand::default) {
                    Ok(admission) => break admission,
                    Err(wait) => now += wait,
                }
            };
            admission.timing.into_iter().for_each(|timing| pacer.finish(timing, now, now + MILLISECOND));
            (now, launches) = (now + MILLISECOND, launches + 1);
        }
        assert!((3000..3100).contains(&launches), "{launches}");
    }
}
