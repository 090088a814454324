//! Joins tenants with their limits and their usage on each card, for `top`, `set` and `doctor`.
//!
//! The limits come from [`aliquot_share::effective`], which the shim uses too. This module only supplies its inputs.

use std::path::Path;

use aliquot_share::attribution::TenantReading;
use aliquot_share::effective::{CardFacts, EffectiveLimits, Sources};
use aliquot_share::policy::Policy;
use aliquot_share::status::CardStatus;
use aliquot_share::usage::{self, CardUsage, Timing};
use aliquot_share::{Bytes, Cores, Uuid};

use super::preload;
use super::runs::{Register, Run};

/// Holds one of the user's runs, with what its policies and its ledger said at one moment.
pub struct Tenant {
    pub run: Run,
    /// The cards on which the tenant has held memory, or has been refused some.
    pub used_cards: Vec<CardUsage>,
    timings: Vec<(Uuid, Timing)>,
    /// This holds only the policies. Variables tighten the limits of single processes, not the run's booking.
    sources: Sources,
}

impl Tenant {
    /// Reads the user's tenants on the real cards, or on one simulated machine. It leaves out nested runs, because
    /// their usage and their shares are a part of the tenant around them.
    pub fn read_all(register: &Register, simulated_machine: Option<&Path>) -> Vec<Self> {
        let is_wanted = |run: &Run| !run.is_nested && run.simulated_machine.as_deref() == simulated_machine;
        register.live_runs().into_iter().filter(is_wanted).map(Self::read).collect()
    }

    fn read(run: Run) -> Self {
        let policies = run.policies.iter().filter_map(|path| Policy::read(path).ok()).collect();
        let cards = usage::read_with_timing(&run.ledger).unwrap_or_default();
        let timings = cards.iter().map(|(usage, timing)| (usage.uuid, *timing)).collect();
        let mut used_cards: Vec<_> = cards.into_iter().map(|(usage, _)| usage).collect();
        used_cards.retain(|card| card.peak > Bytes(0) || card.refused > 0);
        Self { run, used_cards, timings, sources: Sources { policies, ..Sources::default() } }
    }

    /// Returns the tenant's usage of a card, if it has used that card.
    pub fn usage_on(&self, card: Uuid) -> Option<&CardUsage> {
        self.used_cards.iter().find(|usage| usage.uuid == card)
    }

    /// Returns what the tenant's booking and files say of its time on a card.
    pub fn reading_on(&self, card: Uuid) -> TenantReading {
        let timing = self.timings.iter().find(|(uuid, _)| *uuid == card).map(|&(_, timing)| timing);
        let booked = self.sources.booked_cores(None);
        TenantReading::new(self.run.name.clone(), booked, self.usage_on(card), timing.unwrap_or_default())
    }

    /// Returns the tenant's memory cap on a card, if it has one.
    pub fn cap_on(&self, card: &CardStatus) -> Option<Bytes> {
        self.sources.on_card(facts_of(card)).cap
    }

    /// Returns the tenant's cores share, which is the same on every card.
    pub fn cores(&self) -> Option<Cores> {
        self.sources.tightest_cores(None)
    }
}

/// Returns the limits of the calling process, given its `sources`, on a card that it has read through NVML.
pub fn own_limits(sources: &Sources, card: &CardStatus) -> EffectiveLimits {
    let mut limits = sources.on_card(facts_of(card));
    // The shim reports the cap as the card's size. A percentage of that size would apply the limit twice.
    if preload::is_shim_loaded() {
        limits.cap = limits.cap.map(|_| card.total);
    }
    limits
}

fn facts_of(card: &CardStatus) -> CardFacts {
    CardFacts { uuid: card.uuid, index: Some(card.index as usize), total: card.total }
}
