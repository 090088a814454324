//! The other processes on a card, as their notices show them.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use aliquot_share::Uuid;
use aliquot_share::board::{Neighbour, Posted};
use aliquot_share::pacing::{Demand, History, Identity, Nanos, Notice, SECOND};
use parking_lot::{Mutex, RwLock};

use crate::clock;
use crate::driver::nvml;
use crate::limits::Manner;

pub struct Neighbours {
    pub posted: Option<&'static Posted>,
    pub notice: &'static Notice,
    pid_namespace: u64,
    manner: Mutex<Manner>,
    found: RwLock<Vec<Neighbour>>,
    /// NVML's PIDs on the card, when they were listed, and for how many notices.
    listed: Mutex<(Vec<u32>, Nanos, usize)>,
}

fn post(dir: &Path, card: Uuid, manner: Manner) -> Option<&'static Posted> {
    let level = if manner != Manner::default() { log::Level::Warn } else { log::Level::Info };
    let complain = |error: &_| {
        log::log!(level, "cannot use the board {}, so other tenants are unseen: {error}", dir.display())
    };
    Posted::new(dir, card.0).inspect_err(complain).ok().map(|posted| &*Box::leak(Box::new(posted)))
}

impl Neighbours {
    pub fn new(board: Option<&Path>, card: Uuid, manner: Manner) -> Self {
        let posted = board.and_then(|dir| post(dir, card, manner));
        let notice = posted.map_or_else(|| &*Box::leak(Box::default()), Posted::notice);
        let pid_namespace = std::fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino());
        notice.sign(clock::now(), Identity { pid_namespace, driver_pid: 0 }, manner.priority, manner.burst);
        Self {
            posted,
            notice,
            pid_namespace,
            manner: manner.into(),
            found: RwLock::default(),
            listed: Mutex::default(),
        }
    }

    pub fn manner(&self) -> Manner {
        *self.manner.lock()
    }

    /// The others hear of it at the next `refresh`.
    pub fn set_manner(&self, manner: Manner) {
        *self.manner.lock() = manner;
    }

    /// Signs this process's notice, and looks for the others.
    pub fn refresh(&self, now: Nanos, own_pid: Option<u32>, nvml: Option<nvml::Device>) {
        let identity = Identity { pid_namespace: self.pid_namespace, driver_pid: own_pid.unwrap_or(0) };
        let Manner { priority, burst } = self.manner();
        self.notice.sign(now, identity, priority, burst);
        let mut found = self.posted.map(|posted| posted.neighbours(now)).unwrap_or_default();

        // A notice that the driver contradicts would lower this process's prices.
        if let Some((own_pid, nvml)) = own_pid.zip(nvml).filter(|_| !found.is_empty()) {
            let (pids, listed_at, notices) = &mut *self.listed.lock();
            let signed = found.iter().filter(|it| it.heading.identity.driver_pid != 0).count();
            if std::mem::replace(notices, signed) != signed || now > *listed_at + SECOND {
                (*pids, *listed_at) = (nvml.listed_pids(), now);
            }
            found.retain(|Neighbour { heading, .. }| match heading.identity {
                Identity { driver_pid: pid @ 1.., pid_namespace } if pid_namespace == self.pid_namespace => {
                    pids.is_empty() || pid != own_pid && pids.contains(&pid)
                }
                _ => true,
            });
        }
        *self.found.write() = found;
    }

    /// With `only_urgent`, only processes of high priority are read.
    pub fn demand(&self, now: Nanos, only_urgent: bool) -> Demand {
        let found = self.found.read();
        let relevant = found.iter().filter(|it| !only_urgent || it.heading.demand.urgent_until.is_some());
        relevant.filter_map(|it| it.look(now)).fold(Demand::default(), |all, heading| all.and(heading.demand))
    }

    pub fn histories(&self, now: Nanos, since: Nanos) -> Vec<History> {
        let is_recent = |it: &&Neighbour| it.look(now).is_some_and(|heading| heading.as_of + SECOND > since);
        self.found.read().iter().filter(is_recent).map(|it| it.history(now, since)).collect()
    }

    pub fn any_may_burst(&self) -> bool {
        self.found.read().iter().any(|it| it.heading.may_burst)
    }

    /// Whether NVML's PID is a neighbour's.
    pub fn includes(&self, driver_pid: u32) -> bool {
        self.found.read().iter().any(|it| it.heading.identity.driver_pid == driver_pid)
    }

    /// Whether NVML may be hiding one of them.
    pub fn any_in_another_namespace(&self) -> bool {
        self.found.read().iter().any(|it| it.heading.identity.pid_namespace != self.pid_namespace)
    }
}
