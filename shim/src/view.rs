//! The card as seen from inside: as large as the share, with only this tenant on it.

use aliquot_share::ledger::Holder;
use aliquot_share::{Bytes, Uuid};

use crate::context;
use crate::driver::{cuda, nvml};
use crate::hooks::Outcome;
use crate::limits::CardFacts;
use crate::tenant::{Tenant, tenant, unenforceable};

/// Samples this much older than the newest are from a process that has gone idle.
const STALE_SAMPLE_US: u64 = 100_000;

/// A card's memory, as the driver gives it or as the tenant sees it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Memory {
    pub total: u64,
    pub free: u64,
}

impl Memory {
    /// Neighbours do not move `free`, unless the card really has less.
    fn seen_by_tenant(self, cap: Option<Bytes>, held: Bytes) -> Self {
        let total = capped(self.total, cap);
        Self { total, free: total.saturating_sub(held.0).min(self.free) }
    }
}

fn capped(total: u64, cap: Option<Bytes>) -> u64 {
    cap.map_or(total, |cap| cap.0.min(total))
}

pub fn cuda_total(device: cuda::Device, ask: impl FnOnce() -> Outcome<u64>) -> Outcome<u64> {
    let cap = tenant()?.card(device)?.account.cap();
    Ok(capped(ask()?, cap))
}

pub fn cuda_memory(ask: impl FnOnce() -> Outcome<Memory>) -> Outcome<Memory> {
    let account = &context::current(tenant()?)?.card.account;
    let memory = ask()?;
    Ok(account.cap().map_or(memory, |cap| memory.seen_by_tenant(Some(cap), account.recount())))
}

/// The tenant on one card, for an NVML call.
pub struct Inside {
    tenant: &'static Tenant,
    uuid: Uuid,
    index: Option<usize>,
    holders: Vec<Holder>,
}

impl Inside {
    /// `ask` makes the program's own call first, so that its mistakes get the driver's answer.
    pub fn after<T>(device: nvml::Device, ask: impl FnOnce() -> Outcome<T>) -> Outcome<(Self, T)> {
        let tenant = tenant()?;
        let answer = ask()?;
        let key = device.key().ok_or_else(|| unenforceable("NVML cannot say which card is which"))?;
        let card = tenant.ledger.card(key).map_err(unenforceable)?;
        tenant.ledger.forget_the_dead();
        // A process that only looks at cards has no thread to do this.
        tenant.follower.catch_up(&tenant.limits);
        let index = tenant.limits.goes_by_index().then(|| device.index()).flatten();
        Ok((Self { tenant, uuid: Uuid(key), index, holders: tenant.ledger.holders(card) }, answer))
    }

    /// The total and free memory, and what the tenant holds.
    pub fn memory(&self, card: Memory) -> (Memory, u64) {
        let held = self.holders.iter().fold(0, |sum: u64, holder| sum.saturating_add(holder.held.0));
        let facts = CardFacts { uuid: self.uuid, index: self.index, total: Bytes(card.total) };
        (card.seen_by_tenant(self.tenant.limits.on_card(facts).cap, Bytes(held)), held)
    }

    /// Gives a process's row its own PID and figure, or returns `false` if it is a neighbour's.
    pub fn localise<Rest>(&self, row: &mut nvml::Process<Rest>) -> bool {
        self.holder(row.pid).map(|holder| (row.pid, row.memory) = (holder.pid, holder.held.0)).is_some()
    }

    /// The same for a PID alone.
    pub fn localise_pid(&self, pid: &mut u32) -> bool {
        self.holder(*pid).map(|holder| *pid = holder.pid).is_some()
    }

    pub fn driver_pid(&self, own_pid: u32) -> Option<u32> {
        self.holders.iter().find(|holder| holder.pid == own_pid)?.driver_pid
    }

    /// The tenant's part of the card's utilisation, if the driver can say.
    pub fn utilisation(&self, device: nvml::Device) -> Option<u32> {
        if self.holders.iter().any(|holder| holder.driver_pid.is_none()) {
            return None;
        }
        // From timestamp 0 NVML may average its whole history, so that only serves to find the newest.
        let newest = device.samples(0).ok()?.iter().map(|sample| sample.timestamp_us).max().unwrap_or(0);
        let fresh = device.samples(newest.saturating_sub(STALE_SAMPLE_US)).ok()?.into_iter();
        Some(
            fresh
                .filter(|sample| self.holder(sample.pid).is_some())
                .map(|sample| sample.compute_percent.min(100))
                .sum(),
        )
    }

    fn holder(&self, driver_pid: u32) -> Option<&Holder> {
        self.holders.iter().find(|holder| holder.driver_pid == Some(driver_pid))
    }
}
