//! Works out the extended resources that each tenant is charged, when the operator gives `--write-resources`.
//!
//! Quotas, autoscalers and the scheduler count resources and ignore annotations. The charges make a share
//! count in the same way whether its author wrote annotations or resources.

use aliquot_cluster::{Booking, Card};
use aliquot_share::Memory;
use k8s_openapi::api::core::v1::Pod;

use crate::parse::injected::ResourcesByContainer;
use crate::parse::pod::{ContainerExt, PodExt};
use crate::parse::{keys, resource};
use crate::refusal::Refusal;

/// Holds the resources to add to a pod's tenants.
#[derive(Default)]
pub struct Charges {
    /// Each amount is a total over the tenant's cards. A resource that the user wrote is not listed.
    pub resources: ResourcesByContainer,
    /// If a charge depends on the size of the card, this is the usable MiB that it assumes.
    pub assumed_card_mib: Option<u64>,
}

impl Charges {
    /// Charges each tenant. A percentage is taken of the largest card, so that the charge is never too low.
    pub fn new(pod: &Pod, booking: &Booking, cards: &[&Card]) -> Result<Self, Refusal> {
        let largest = cards.iter().max_by_key(|card| card.usable_mib);
        let mut charges = Self::default();
        // A node's resources leave out its cards in MIG mode, so a MIG instance is not charged.
        for (container, tenant) in
            pod.tenants(booking).filter(|(container, _)| !resource::asks_for_mig(container))
        {
            let mib = match tenant.share.memory {
                Some(Memory::Size(size)) => size.mib(),
                _ => {
                    let card = largest.ok_or_else(|| Refusal::no_card_known(tenant))?;
                    charges.assumed_card_mib = Some(card.usable_mib);
                    booking.mib_of(tenant, card)
                }
            };
            for (key, per_card) in [(keys::MEMORY_MIB, mib), (keys::CORES, tenant.cores()), (keys::CARDS, 1)]
            {
                if per_card > 0 && container.resource(key).is_none() {
                    let resources = charges.resources.entry(container.name.clone()).or_default();
                    resources.insert(key.into(), per_card * tenant.cards);
                }
            }
        }
        Ok(charges)
    }
}
