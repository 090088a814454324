//! Finds this process in NVML's list, where a container's PIDs may be the host's.

use aliquot_share::Bytes;

use super::Account;
use super::books::PAGE;
use crate::driver::cuda::{self, ContextHandle};
use crate::driver::nvml;

const PROBES: usize = 12;
const LARGEST_PROBE_PAGES: u64 = 4;

impl Account {
    /// Learns this process's PID in NVML's lists, given the PIDs that were there before its context.
    pub fn identify_process(&self, context: ContextHandle, others: &[u32]) {
        if self.gauge.member.driver_pid().is_none()
            && let Some(pid) = self.gauge.nvml.and_then(|nvml| own_pid(self, nvml, context, others))
        {
            log::debug!("the driver knows process {} as {pid}", std::process::id());
            self.gauge.member.set_driver_pid(pid);
        }
    }
}

/// The one PID that arrived with `context`, or else the one whose memory moves with a probe.
fn own_pid(account: &Account, card: nvml::Device, context: ContextHandle, others: &[u32]) -> Option<u32> {
    // The MPS server arrives with its first client, and must not be taken for it.
    let is_client = account.gauge.device.is_under_mps();
    let rows = if is_client { card.mps_clients().collect() } else { card.memory_by_process().ok()? };
    let listed: Vec<_> = rows.into_iter().map(|(pid, _)| pid).collect();
    let newcomers: Vec<_> = listed.iter().copied().filter(|pid| !others.contains(pid)).collect();
    match newcomers[..] {
        [only] => Some(only),
        [] if is_client && listed.is_empty() => None,
        [] => context.while_current(|| by_probing(account, card, listed)).ok()?,
        _ => context.while_current(|| by_probing(account, card, newcomers)).ok()?,
    }
}

fn by_probing(account: &Account, card: nvml::Device, mut candidates: Vec<u32>) -> Option<u32> {
    for _ in 0..PROBES {
        // Random, so that two processes that probe together come apart.
        let size = Bytes(fastrand::u64(1..=LARGEST_PROBE_PAGES) * PAGE);
        let Some(_reservation) = account.reserve_if_room(size) else { continue };
        let before = card.memory_by_process().ok()?;
        let address = cuda::allocate(size).ok()?;
        let during = card.memory_by_process();
        cuda::free(address).ok()?;
        let (during, after) = (during.ok()?, card.memory_by_process().ok()?);

        let moved = |pid: &u32| {
            let mut at_rest = before.iter().filter(|row| row.0 == *pid && after.contains(row));
            at_rest.any(|(_, held)| during.contains(&(*pid, Bytes(held.0 + size.0))))
        };
        match candidates.iter().copied().filter(moved).collect::<Vec<_>>()[..] {
            [] => {}
            [only] => return Some(only),
            ref several => candidates = several.to_vec(),
        }
    }
    None
}
