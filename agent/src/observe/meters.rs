//! Gives each poll to `aliquot_share::attribution`, which works out every container's busy time, who falls short,
//! and who took the time. The `watchdog` adds the polls, and the `observer` copies the figures into its reports.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use aliquot_share::Uuid;
use aliquot_share::attribution::{CardMeter, ProcessReading, Reading, TenantReading};

use super::processes::{self, ContainerProcess};
use super::report::ContainerReport;
use crate::inventory::{CardInfo, CardProcess, Inventory};

/// Holds a meter for each card that has been polled.
#[derive(Default)]
pub struct Meters(BTreeMap<Uuid, CardMeter>);

impl Meters {
    /// Returns a card's meter.
    pub fn of(&self, card: Uuid) -> Option<&CardMeter> {
        self.0.get(&card)
    }

    /// Adds a poll. The `reports` must have been read from the ledgers just now.
    pub fn add_poll(
        &mut self,
        inventory: &Inventory,
        processes: &[ContainerProcess],
        reports: &[ContainerReport],
    ) {
        for card in &inventory.cards {
            self.0.entry(card.uuid).or_default().update(&reading(card, processes, reports));
        }
    }

    /// Copies each container's figures into its report.
    pub fn fill_in(&self, reports: &mut [ContainerReport]) {
        for report in reports {
            if let Some(meter) = self.of(report.card) {
                let name = report.name();
                report.time = meter.tenant_time(&name);
                report.busy_seconds =
                    meter.busy_seconds(&name, report.ledger.as_ref().and_then(|it| it.busy));
            }
        }
    }
}

fn reading(card: &CardInfo, in_containers: &[ContainerProcess], reports: &[ContainerReport]) -> Reading {
    let reports = reports.iter().filter(|report| report.card == card.uuid);
    let by_container: HashMap<_, _> = reports.clone().map(|it| ((&it.pod.uid, &it.container), it)).collect();
    let owners: HashMap<u32, _> = in_containers
        .iter()
        .filter_map(|it| Some((it.usage.pid, (*by_container.get(&(&it.pod_uid, &it.container))?, &it.pids))))
        .collect();

    let process = |process: &CardProcess| {
        let owner = owners.get(&process.pid);
        let is_managed = owner.is_some_and(|(report, pids)| report.ledger_lists(pids));
        ProcessReading {
            pid: process.pid,
            command: (!is_managed).then(|| processes::command(process.pid)).flatten(),
            tenant: owner.map(|(report, _)| report.name()),
            is_managed,
            sampled: process.busy.map(|busy| busy.fraction),
        }
    };
    let tenant = |report: &ContainerReport| {
        let booked = report.share.and_then(|share| share.cores);
        TenantReading::new(report.name(), booked, report.ledger.as_ref(), report.timing)
    };
    Reading {
        at: Instant::now(),
        utilisation: card.load.utilisation,
        processes: card.load.processes.iter().map(process).collect(),
        tenants: reports.map(tenant).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_managed_only_if_its_containers_ledger_lists_it() {
        let mut card = Inventory::example("1").cards.remove(1);
        // These PIDs are above Linux's largest, so no real process has them.
        card.load.processes = Vec::from_iter((5_000_001..=5_000_003).map(|pid| CardProcess {
            pid,
            memory: Default::default(),
            busy: None,
        }));
        let in_container = |index: usize, own_pid| ContainerProcess {
            pod_uid: String::new(),
            container: "main".into(),
            card: card.uuid,
            usage: card.load.processes[index],
            pids: vec![card.load.processes[index].pid, own_pid],
        };
        let reading =
            reading(&card, &[in_container(0, 7), in_container(1, 8)], &[ContainerReport::example()]);
        let owners = Vec::from_iter(reading.processes.iter().map(|it| (it.tenant.as_deref(), it.is_managed)));
        assert_eq!(owners, [(Some("//main"), true), (Some("//main"), false), (None, false)]);
        assert_eq!(reading.tenants[0].booked, Some(30.0));
    }
}
