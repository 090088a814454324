//! The figures for one container on one card, and for one card. The `observer` builds these reports, and the
//! metrics, the status file and the watchdog all read them, so the three always agree.

use std::sync::Arc;

use aliquot_cluster::Room;
use aliquot_share::usage::CardUsage;
use aliquot_share::{Bytes, Priority, Share, Uuid};

use super::observations::{Observation, Violation};
use crate::inventory::{CardInfo, PodInfo};

/// Describes one container's share and use of one card.
pub struct ContainerReport {
    pub pod: Arc<PodInfo>,
    pub container: String,
    pub card: Uuid,
    /// The share is `None` if the container uses the card without having a share of it.
    pub share: Option<Share>,
    /// This is the memory cap under the current share.
    pub memory_limit: Option<Bytes>,
    /// This is the memory cap with which the container was admitted, before any resize.
    pub admitted_memory_limit: Option<Bytes>,
    /// These figures come from the tenant's own ledger, which the tenant could forge.
    pub ledger: Option<CardUsage>,
    /// These figures come from the driver.
    pub observed: Observation,
}

impl ContainerReport {
    /// Returns the memory that the container holds. A forged ledger cannot lower it below the
    /// driver's figure.
    pub fn memory_used(&self) -> Bytes {
        self.ledger.as_ref().map_or(Bytes(0), |ledger| ledger.held).max(self.observed.memory)
    }

    /// Returns the most memory that either source has shown the container to hold.
    pub fn memory_peak(&self) -> Bytes {
        let ledger_peak = self.ledger.as_ref().map_or(Bytes(0), |ledger| ledger.peak);
        ledger_peak.max(self.observed.peak_memory).max(self.memory_used())
    }

    /// Returns how many allocations the shim has refused at the cap.
    pub fn refused_allocations(&self) -> u64 {
        self.ledger.as_ref().map_or(0, |ledger| ledger.refused)
    }

    /// Returns how long the card has run the container's kernels.
    ///
    /// The shim times launches only for a tenant with a cores limit or a priority. For such a tenant its
    /// figure is more accurate than the driver's samples.
    pub fn busy_seconds(&self) -> Option<f64> {
        let from_shim = self.ledger.as_ref().and_then(|ledger| ledger.busy).map(|busy| busy.as_secs_f64());
        if self.cores_limit().is_some_and(|limit| limit < 1.0) {
            from_shim.or(Some(0.0))
        } else if self.share.is_some_and(|share| share.priority != Priority::Normal) {
            from_shim.or(self.observed.busy_seconds)
        } else {
            self.observed.busy_seconds.or(from_shim)
        }
    }

    /// Returns how long the container's launches have waited for its share of time.
    pub fn throttled_seconds(&self) -> f64 {
        self.ledger.as_ref().map_or(0.0, |ledger| ledger.throttled.as_secs_f64())
    }

    /// Returns the container's share of the card's time, as a fraction between 0 and 1.
    pub fn cores_limit(&self) -> Option<f64> {
        self.share?.cores.map(|cores| cores.0.of(10_000) as f64 / 10_000.0)
    }

    /// Returns whether the container has a share, and the watchdog has found no violation of it.
    pub fn is_enforced(&self) -> bool {
        self.share.is_some() && Violation::ALL.iter().all(|&kind| !self.observed.has_violation(kind))
    }
}

/// Describes one card, and how much of it is promised to tenants.
pub struct CardReport<'a> {
    pub card: &'a CardInfo,
    pub allotted_memory: Bytes,
    /// This is a fraction of the card's time. It exceeds 1 on an oversubscribed card.
    pub allotted_cores: f64,
}

impl<'a> CardReport<'a> {
    /// Adds up the shares of a card. Pods with a claim count through the room that they have `booked`. Pods
    /// in attach mode book no particular card, so they count once they have been seen on this one.
    pub fn new(card: &'a CardInfo, booked: Room, containers: &[ContainerReport]) -> Self {
        let attached = containers.iter().filter(|report| report.card == card.uuid && !report.pod.has_claim);
        let attached_bytes: u64 = attached.clone().filter_map(|report| Some(report.memory_limit?.0)).sum();
        let attached_cores: f64 = attached.filter_map(ContainerReport::cores_limit).sum();
        Self {
            card,
            allotted_memory: Bytes(Bytes::from_mib(booked.memory_mib).0 + attached_bytes),
            allotted_cores: booked.cores as f64 / 100.0 + attached_cores,
        }
    }
}

#[cfg(test)]
impl ContainerReport {
    /// Returns a tenant on card 1 with 30 cores, resized from 2 GiB to 1 GiB. Its ledger lists only PID 7.
    pub fn example() -> Self {
        let ledger = CardUsage {
            uuid: Uuid(1),
            held: Bytes(0),
            peak: Bytes(0),
            refused: 0,
            busy: None,
            throttled: std::time::Duration::ZERO,
            holders: vec![aliquot_share::ledger::Holder { pid: 7, driver_pid: None, held: Bytes(1) }],
        };
        Self {
            pod: Arc::default(),
            container: "main".into(),
            card: Uuid(1),
            share: Some(Share { cores: "30".parse().ok(), ..Share::default() }),
            memory_limit: Some(Bytes::from_mib(1024)),
            admitted_memory_limit: Some(Bytes::from_mib(2048)),
            ledger: Some(ledger),
            observed: Observation::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn busy_time_comes_from_the_shim_if_it_times_launches_and_otherwise_from_the_driver() {
        let busy_seconds = |cores: Option<&str>, priority| {
            let mut report = ContainerReport::example();
            report.share =
                Some(Share { cores: cores.map(|text| text.parse().unwrap()), priority, ..Share::default() });
            report.ledger.as_mut().unwrap().busy = Some(Duration::from_secs(2));
            report.observed.busy_seconds = Some(7.0);
            report.busy_seconds()
        };
        assert_eq!(busy_seconds(Some("30"), Priority::Normal), Some(2.0));
        assert_eq!(busy_seconds(None, Priority::High), Some(2.0));
        assert_eq!(busy_seconds(Some("100"), Priority::Normal), Some(7.0));
    }
}
