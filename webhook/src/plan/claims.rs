//! Refuses ResourceClaims and templates with which a user could get a card without going through the webhook.
//!
//! The chart sends only other people's claims here. It exempts the webhook and Kubernetes' claim controller.

use aliquot_cluster::names::DRIVER;
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimSpec, ResourceClaimTemplate};
use kube::ResourceExt;

use crate::parse::injected::TEMPLATE_PREFIX;
use crate::refusal::Refusal;

/// Refuses a claim that asks for one of aliquot's cards.
pub fn check_claim(claim: &ResourceClaim) -> Result<(), Refusal> {
    if asks_for_aliquot_card(&claim.spec) {
        return Err(Refusal::UnmanagedClaim(format!("the ResourceClaim {:?}", claim.name_any())));
    }
    Ok(())
}

/// Refuses a template that asks for one of aliquot's cards, or that could be mistaken for one of the
/// webhook's.
pub fn check_template(template: &ResourceClaimTemplate) -> Result<(), Refusal> {
    let name = template.name_any();
    if asks_for_aliquot_card(&template.spec.spec) {
        return Err(Refusal::UnmanagedClaim(format!("the ResourceClaimTemplate {name:?}")));
    }
    if name.starts_with(TEMPLATE_PREFIX) {
        return Err(Refusal::NameTaken(name));
    }
    Ok(())
}

fn asks_for_aliquot_card(spec: &ResourceClaimSpec) -> bool {
    let mut requests = spec.devices.iter().flat_map(|devices| devices.requests.iter().flatten());
    requests.any(|request| {
        request.exactly.iter().any(|exact| exact.device_class_name == DRIVER)
            || request
                .first_available
                .iter()
                .flatten()
                .any(|alternative| alternative.device_class_name == DRIVER)
    })
}
