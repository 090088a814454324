//! Reads which cards the scheduler chose for a ResourceClaim, and the room that it booked on each. `pods`
//! keeps the result for every pod on the node, and dra mode checks a claim's shares against it.

use aliquot_cluster::{Room, Tenant, names};
use aliquot_share::Uuid;
use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, ResourceClaim};
use kube::ResourceExt;

/// Holds what the scheduler has booked for one pod's claim.
#[derive(Clone, Debug)]
pub struct Allocation {
    pub claim_uid: String,
    /// Each entry is a card and the room booked on it. The index is the slot in the pod's booking.
    pub cards: Vec<(Uuid, Room)>,
}

impl Allocation {
    /// Reads a claim's allocation, which has no cards if the scheduler has not allocated the claim.
    pub fn from_claim(claim: &ResourceClaim) -> Self {
        let card_in_slot = |slot| {
            let request = names::card_request(slot);
            let (result, room) =
                Room::booked_by(claim).find(|(result, _)| request_name(result) == request)?;
            Some((result.device.parse().ok()?, room))
        };
        Self { claim_uid: claim.uid().unwrap_or_default(), cards: (0..).map_while(card_in_slot).collect() }
    }

    /// Returns whether `card` fills one of the tenant's slots.
    pub fn assigns(&self, card: Uuid, tenant: &Tenant) -> bool {
        (0..).zip(&self.cards).any(|(slot, &(uuid, _))| uuid == card && tenant.slots().contains(&slot))
    }
}

/// Returns the name of the request that a result answers. If the request had alternatives, Kubernetes reports
/// `REQUEST/ALTERNATIVE`, and the second part is dropped.
pub fn request_name(result: &DeviceRequestAllocationResult) -> &str {
    result.request.split_once('/').map_or(&result.request, |(request, _alternative)| request)
}
