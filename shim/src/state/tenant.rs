//! The root of the shim's state: this process as a part of its tenant. `ops::startup` creates it on the first
//! hooked call.

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use aliquot_share::Uuid;
use aliquot_share::counters::{CardCounters, Counters};
use aliquot_share::ledger::{Ledger, Member};

use super::capture::Captures;
use super::card::Cards;
use super::compute::{BusyRates, MonitorState};
use super::context::Contexts;
use super::limits::Limits;
use super::memory::{Account, Handles, Releases};
use crate::base::epoch;
use crate::base::lock::{Leaf, OnceCell};
use crate::base::outcome::{Outcome, unenforceable};

/// Holds all the state of one process of a tenant.
pub struct Tenant {
    pub limits: Limits,
    pub ledger: Ledger,
    pub cards: Cards,
    pub contexts: Contexts,
    pub captures: Captures,
    pub handles: Handles,
    pub releases: Releases,
    pub monitor: MonitorState,
    pub busy_rates: BusyRates,
    member: OnceCell<Leaf, Member<'static>>,
    counters: OnceCell<Leaf, Option<Counters>>,
}

/// Points to the tenant, or to the reason why there is none. It is null until start-up, and its target is never
/// freed. It is not a `OnceCell`, because a forked child must reset it.
static CURRENT: AtomicPtr<Outcome<Tenant>> = AtomicPtr::new(null_mut());

impl Tenant {
    pub fn new(limits: Limits, ledger: Ledger) -> Self {
        Self {
            limits,
            ledger,
            cards: Cards::default(),
            contexts: Contexts::default(),
            captures: Captures::default(),
            handles: Handles::default(),
            releases: Releases::default(),
            monitor: MonitorState::default(),
            busy_rates: BusyRates::default(),
            member: OnceCell::new(),
            counters: OnceCell::new(),
        }
    }

    /// Returns the result of start-up, or `None` if start-up has not happened.
    #[inline(always)]
    pub fn startup_result() -> Option<&'static Outcome<Self>> {
        // SAFETY: the pointer is null, or comes from a box that is never freed.
        unsafe { CURRENT.load(Acquire).as_ref() }
    }

    /// Returns the tenant, if this process is part of one and has already used CUDA or NVML.
    pub fn loaded() -> Option<&'static Self> {
        Self::startup_result()?.as_ref().ok()
    }

    /// Stores the result of start-up and returns it. If threads race, all get the first one's result. The others
    /// are leaked, but they are small and hold no slot in the ledger.
    pub fn install(result: Outcome<Self>) -> &'static Outcome<Self> {
        let own = Box::into_raw(Box::new(result));
        let first = CURRENT.compare_exchange(null_mut(), own, AcqRel, Acquire).err().unwrap_or(own);
        // SAFETY: either pointer comes from a box that is never freed.
        unsafe { &*first }
    }

    /// Makes a forked child start up again, because it has no part in its parent's slot in the ledger. It uses only
    /// atomics and `close`, so it is safe in a fork handler.
    pub extern "C" fn reset_after_fork() {
        if let Some(member) = Self::loaded().and_then(|parent| parent.member.get()) {
            member.disown();
        }
        epoch::invalidate_caches();
        CURRENT.store(null_mut(), Release);
    }

    /// Returns this process's slot in the ledger, and takes one on the first call. A process that only uses NVML
    /// never needs one.
    pub fn member(&'static self) -> Outcome<&'static Member<'static>> {
        self.member.get_or_try_init(|| Member::join(&self.ledger, std::process::id()).map_err(unenforceable))
    }

    /// Returns the tenant's counters for a card. No limit depends on them, so if their file cannot be opened, the
    /// process counts in private memory.
    pub fn counters_of(&'static self, card: Uuid) -> &'static CardCounters {
        let ledger = &self.limits.ledger;
        let warn = |error: &_| log::warn!("cannot keep counters beside {}: {error}", ledger.display());
        let file = self.counters.get_or_init(|| Counters::open(ledger).inspect_err(warn).ok());
        file.as_ref().and_then(|file| file.card(card)).unwrap_or_else(|| Box::leak(Box::default()))
    }

    /// Returns the account of each card in use.
    #[inline(always)]
    pub fn accounts(&self) -> impl Iterator<Item = &Account> {
        self.cards.in_use().map(|card| &card.account)
    }

    /// Returns the addresses of the shared files that are mapped. It takes no lock, so a signal handler can call it.
    pub fn mappings(&self) -> impl Iterator<Item = Range<usize>> {
        let limiters = || self.cards.in_use().filter_map(|card| card.limiter.get());
        let records = limiters().filter_map(|limiter| Some(limiter.neighbours.own_record?.addresses()));
        let missed = limiters().filter_map(|limiter| Some(limiter.missed_time()?.addresses()));
        let counters = self.counters.get().and_then(Option::as_ref).map(Counters::addresses);
        records.chain(missed).chain(counters).chain([self.ledger.addresses()])
    }
}
