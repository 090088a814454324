//! Compares a share with what is left of the cards, beside what other tenants have booked and all processes hold.

use aliquot_share::{Bytes, Cores, Memory, Share};
use anyhow::{Context, Result, anyhow, ensure};

use crate::host::cards::Card;
use crate::host::identity::Identity;
use crate::host::tenants::{self, Tenant};

/// Cores are added up in hundredths of a percent, so that the sum is exact.
const WHOLE_CARD: u64 = 10_000;

/// Holds the machine's cards, and the tenant whose share is being checked.
pub struct Cards<'a> {
    pub all: &'a [Card],
    pub identity: &'a Identity,
    pub own: Option<&'a Tenant>,
    pub is_new: bool,
}

/// Holds one card, with the tenant's neighbours there.
pub struct Place<'a> {
    card: &'a Card,
    own_held: u64,
    neighbours: Vec<&'a Tenant>,
}

impl<'a> Cards<'a> {
    /// Runs `check` on every card that the tenant has used. A new tenant is checked on the card that a program
    /// uses by default. For any other that has used no card yet, one card that it can see must pass.
    pub fn require(&self, others: &[&'a Tenant], check: impl Fn(&Place) -> Result<()>) -> Result<()> {
        let used = self.own.map(|own| &own.used_cards[..]).unwrap_or_default();
        if used.is_empty() {
            let mut visible =
                Vec::from_iter(self.all.iter().filter(|card| self.identity.can_see(&card.status)));
            visible.sort_by_key(|card| self.identity.position_of(&card.status));
            visible.truncate(if self.is_new { 1 } else { usize::MAX });
            let outcomes = visible.into_iter().map(|card| check(&self.place(card, others)));
            return outcomes
                .reduce(|first, next| first.or_else(|error| next.map_err(|_| error)))
                .unwrap_or_else(|| Err(anyhow!("cannot tell whether there is room: no card answers")));
        }
        used.iter().try_for_each(|used| {
            let silent = || format!("cannot tell whether {} has room: it does not answer", used.uuid);
            let card = self.all.iter().find(|card| card.status.uuid == used.uuid).with_context(silent)?;
            check(&self.place(card, others))
        })
    }

    fn place(&self, card: &'a Card, others: &[&'a Tenant]) -> Place<'a> {
        // A tenant that has used no card yet may still choose any that it can see.
        let is_here = |other: &&Tenant| {
            let may_come = other.used_cards.is_empty() && other.identity.can_see(&card.status);
            may_come || other.usage_on(card.status.uuid).is_some()
        };
        let neighbours = others.iter().copied().filter(is_here).collect();
        Place { card, own_held: self.own.map_or(0, |own| held(own, card)), neighbours }
    }
}

impl Place<'_> {
    /// Fails unless the card has room for each part of `new` that is larger than in `old`.
    pub fn require_room(&self, old: Share, new: Share) -> Result<()> {
        new.memory.map_or(Ok(()), |memory| self.require_memory(old.memory, memory))?;
        let Some(cores) = new.cores.filter(|&cores| Some(cores) > old.cores) else { return Ok(()) };
        let index = self.card.status.index;
        self.fit_cores(cores, WHOLE_CARD).map_err(|left| {
            anyhow!("card {index} has no room for cores {cores}: others have booked all but {left}%")
        })
    }

    fn require_memory(&self, old: Option<Memory>, new: Memory) -> Result<()> {
        let Card { status, free, .. } = self.card;
        let (index, total, wanted) = (status.index, status.total, new.on_card(status.total));
        // A card with unified memory has no size to compare with.
        if total == Bytes(0) || old.is_some_and(|old| wanted <= old.on_card(total)) {
            return Ok(());
        }
        let untaken =
            |other: &&Tenant| booked_memory(other, self.card).saturating_sub(held(other, self.card));
        let room =
            free.0.saturating_add(self.own_held).saturating_sub(self.neighbours.iter().map(untaken).sum());
        // The driver keeps a part of the card for itself. New shares that add up to the whole card are not refused for
        // that, but a raise is, so that it takes nothing from a neighbour.
        let usable = free.0 + status.used.0;
        let needed = match old {
            Some(_) => wanted.0.min(usable),
            None => wanted.0.saturating_sub(total.0.saturating_sub(usable)),
        };
        ensure!(
            needed <= room,
            "card {index} has no room for memory {new}: others hold or have booked all but {}Mi",
            Bytes(room).mib()
        );
        ensure!(
            !matches!(new, Memory::Size(size) if size > total),
            "card {index} has no room for memory {new}: it has {total}"
        );
        Ok(())
    }

    /// Fails if `memory` and the neighbours' memory together are above `max`.
    pub fn require_memory_within(&self, memory: Memory, max: Memory) -> Result<()> {
        let size = |memory| cap(Share { memory: Some(memory), ..Share::default() }, self.card);
        let others = self.neighbours.iter().map(|it| booked_memory(it, self.card).max(held(it, self.card)));
        let left = size(max).saturating_sub(others.fold(0, u64::saturating_add));
        ensure!(
            size(memory) <= left,
            "memory {memory} is too much: you may have {max} of card {} in all, and {}Mi of that is left",
            self.card.status.index,
            Bytes(left).mib()
        );
        Ok(())
    }

    /// Fails if `cores` and the neighbours' cores together are above `max`.
    pub fn require_cores_within(&self, cores: Cores, max: Cores) -> Result<()> {
        let index = self.card.status.index;
        self.fit_cores(cores, max.0.of(WHOLE_CARD)).map_err(|left| {
            anyhow!(
                "cores {cores} is too much: you may have {max} of card {index} in all, and {left}% is left"
            )
        })
    }

    /// Checks that `cores` fits under `limit` beside the neighbours' cores. The error is the percentage that is left.
    fn fit_cores(&self, cores: Cores, limit: u64) -> Result<(), f64> {
        let left = limit.saturating_sub(self.booked_cores());
        if cores.0.of(WHOLE_CARD) <= left { Ok(()) } else { Err(left as f64 / 100.0) }
    }

    fn booked_cores(&self) -> u64 {
        let booked = |other: &&Tenant| shares(other).filter_map(|share| share.cores).max();
        self.neighbours.iter().filter_map(booked).map(|cores| cores.0.of(WHOLE_CARD)).sum()
    }
}

/// Returns a tenant's share, and the one that it is asking for. It may end up with either.
fn shares(tenant: &Tenant) -> impl Iterator<Item = Share> {
    tenant.share.into_iter().chain(tenant.requested)
}

fn booked_memory(tenant: &Tenant, card: &Card) -> u64 {
    shares(tenant).map(|share| cap(share, card)).max().unwrap_or(0)
}

fn cap(share: Share, card: &Card) -> u64 {
    tenants::cap_of(share, &card.status).map_or(0, |cap| cap.0)
}

fn held(tenant: &Tenant, card: &Card) -> u64 {
    tenant.usage_on(card.status.uuid).map_or(0, |usage| usage.held.0)
}
