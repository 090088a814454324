//! Asks the driver how much memory is in use: by this process, by one of its pools, or on the whole card. Each query
//! returns `None` if the driver cannot answer it.

use aliquot_share::Bytes;
use aliquot_share::ledger::{CardId, Ledger, Member};

use super::allocations::PoolId;
use crate::base::driver::{NvmlLink, cuda, nvml};
use crate::state::capture::Captures;

/// Holds what is needed to query one card's memory.
#[derive(Clone, Copy)]
pub struct DriverUsage {
    pub device: cuda::Device,
    pub nvml: &'static NvmlLink,
    /// The slot in the ledger, which records the PID under which NVML lists this process.
    pub member: &'static Member<'static>,
    pub captures: &'static Captures,
}

impl DriverUsage {
    /// Returns what NVML reports for this process. The query is slow.
    pub fn of_process(self) -> Option<Bytes> {
        let pid = self.member.driver_pid()?;
        self.nvml.device()?.memory_of(pid).ok()
    }

    /// Returns what all processes together hold on the card.
    pub fn of_card(self) -> Option<Bytes> {
        let by_nvml = self.nvml.device().and_then(|nvml| nvml.memory().ok()).map(|memory| Bytes(memory.used));
        by_nvml.or_else(|| self.of_card_by_cuda())
    }

    /// Returns the same without NVML, which is cheaper. CUDA can answer only for the current context's card.
    pub fn of_card_by_cuda(self) -> Option<Bytes> {
        if cuda::Device::of_current_context().is_ok_and(|current| current != self.device) {
            return None;
        }
        self.captures.relaxed(cuda::memory_in_use)?.ok()
    }

    /// Returns what a pool has reserved.
    pub fn of_pool(self, pool: PoolId) -> Option<Bytes> {
        match pool {
            PoolId::Named(handle) => self.captures.relaxed(|| handle.reserved())?.ok(),
            PoolId::Graphs => self.captures.relaxed(|| self.device.graph_memory())?.ok(),
            PoolId::Unknown => None,
        }
    }
}

/// Removes from the ledger what the tenant's dead processes held on a card, except what NVML still reports for them.
pub fn reap_dead_processes(ledger: &Ledger, card: CardId, nvml: Option<nvml::Device>) {
    // While NVML fails, it cannot show that the memory has gone.
    let listed = |nvml: nvml::Device, pid| nvml.memory_of(pid).unwrap_or(Bytes(u64::MAX));
    ledger.reap_and_recount(card, |pid| nvml.map_or(Bytes(0), |nvml| listed(nvml, pid)));
}
