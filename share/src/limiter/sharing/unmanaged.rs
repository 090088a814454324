//! Finds out from NVML whether processes without a notice use the card.
//!
//! A sample may name one process for the whole card's time, so its figure is never used, only its PID. That
//! PID may be the host's while the process list has the container's, so PIDs are counted as well as compared.

use rustc_hash::FxHashMap;

use crate::limiter::activity::{CardLoad, Peer};
use crate::limiter::record::Identity;
use crate::limiter::tuning::{NVML_PERIOD, RECENT};
use crate::model::time::Nanos;

/// One look at NVML. A part is `None` if the driver does not give it.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct CardReading {
    /// The card's busy percentage.
    pub utilisation: Option<u32>,
    /// The PIDs in the samples since the last look.
    pub sampled: Option<Vec<u32>>,
    /// How many processes NVML lists.
    pub listed: Option<usize>,
    /// Whether the card holds memory of processes that NVML hides from this one.
    pub has_hidden: bool,
}

#[derive(Default)]
pub struct UnmanagedWatch {
    /// When each PID was last in a sample.
    sampled: FxHashMap<u32, Nanos>,
    /// When each process on the board last had work, and whether samples use the PID in its notice.
    managed: FxHashMap<(u64, u32), (Nanos, bool)>,
}

impl UnmanagedWatch {
    /// Whether this process should read NVML now. The one that read it last goes on doing so, and another takes
    /// over when it stops. Unmanaged processes may be reading it too, so each of them lengthens the period.
    pub fn is_due(now: Nanos, latest: CardLoad, is_own: bool) -> bool {
        let period = (NVML_PERIOD * u64::from(latest.unmanaged).max(1)).min(RECENT - NVML_PERIOD);
        now >= latest.read_at + if is_own { period } else { 2 * period }
    }

    /// This process, and the neighbours that have a context. Only those have a PID from the driver.
    pub fn managed(peers: &[Peer]) -> usize {
        1 + peers.iter().filter(|peer| peer.heading.identity.driver_pid != 0).count()
    }

    pub fn update(
        &mut self,
        now: Nanos,
        reading: &CardReading,
        previous: CardLoad,
        own: Identity,
        peers: &[Peer],
    ) -> CardLoad {
        self.sampled.extend(reading.sampled.iter().flatten().map(|&pid| (pid, now)));
        self.sampled.retain(|_, seen| now < *seen + RECENT);
        let active = peers.iter().map(|peer| (peer.heading.identity, peer.active_until()));
        for (Identity { pid_namespace, driver_pid }, active_until) in active.chain([(own, now)]) {
            let (last_active, is_matched) = self.managed.entry((pid_namespace, driver_pid)).or_default();
            *last_active = active_until;
            *is_matched |= pid_namespace == own.pid_namespace && self.sampled.contains_key(&driver_pid);
        }
        // A sample comes up to a period after the work, and is then remembered.
        self.managed.retain(|_, (last_active, _)| now < *last_active + 2 * RECENT);

        let is_managed = |pid: &u32| self.managed.contains_key(&(own.pid_namespace, *pid));
        let unknown_pids = self.sampled.keys().filter(|pid| !is_managed(pid)).count();
        let unmatched = self.managed.values().filter(|(_, is_matched)| !is_matched).count();
        let at_work = unknown_pids.saturating_sub(unmatched);

        let elsewhere =
            peers.iter().filter(|it| it.heading.identity.pid_namespace != own.pid_namespace).count();
        let hidden = if reading.has_hidden { elsewhere.max(1) } else { 0 };
        let present =
            reading.listed.map_or(0, |listed| (listed + hidden).saturating_sub(Self::managed(peers)));

        let is_sampled = at_work > 0 && reading.sampled.iter().flatten().any(|pid| !is_managed(pid));
        let is_new = present > previous.unmanaged as usize;
        // Only samples that name nobody else can show that a process which is there is idle.
        let is_suspected =
            is_sampled || is_new || present > 0 && (reading.sampled.is_none() || unknown_pids > 0);
        CardLoad {
            read_at: now,
            utilisation: reading.utilisation,
            unmanaged: present.max(at_work) as u32,
            suspected_at: match is_suspected {
                true => now,
                false if present.max(at_work) == 0 && reading.listed.is_some() => 0,
                false => previous.suspected_at,
            },
            sampled_at: if is_sampled { now } else { previous.sampled_at },
        }
    }
}
