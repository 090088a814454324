//! Applies a plan to a pod. `server` calls these functions, one for each kind of change to a pod.
//!
//! The edits that every mode needs are made here: the policies, the booking, the charges and the settings of
//! the spec. The remaining edits are in the file for the pod's mode.

use std::collections::HashSet;

use aliquot_cluster::names::{BOOKING, CHARGED_AS, HOLD, POD_CLAIM, POLICY_PREFIX, TEMPLATE_LABEL};
use aliquot_share::policy;
use k8s_openapi::api::resource::v1::ResourceClaimTemplate;
use serde_json::{Value, json};

use super::document::PodDocument;
use super::json::{self, edit_containers, map_at, name_of};
use super::{attach, dra};
use crate::parse::Rewrite;
use crate::parse::injected::{self, CHANGED_RESOURCES};
use crate::parse::pod::{NO_DEVICES, VISIBLE_DEVICES};
use crate::plan::{CardAccess, ModePlan, PodPlan, SharePlan};

/// Edits a new pod. In dra mode it returns the template that must exist before the pod does.
pub fn create(document: &mut PodDocument, plan: &PodPlan) -> Option<ResourceClaimTemplate> {
    rewrite(document, &plan.rewrites);
    let shares = plan.shares.as_ref()?;
    let pod = &mut document.edited;

    record_booking(pod, shares);
    record_changed_resources(pod, shares);
    let charges = shares.charges.resources.iter().map(|(name, resources)| (name.as_str(), resources));
    edit_containers(pod, charges, |container, resources| {
        resources.iter().for_each(|(name, &amount)| json::set_resource(container, name, amount));
    });
    let card_access = shares.card_access.iter().map(|(name, access)| (name.as_str(), access));
    edit_containers(pod, card_access, |container, access| match access {
        CardAccess::AssignedOnly => json::remove_items(container, "/env", |name| name == VISIBLE_DEVICES),
        CardAccess::Hidden => json::set_variable(container, VISIBLE_DEVICES, NO_DEVICES),
    });
    for (key, value) in [("runtimeClassName", &shares.runtime_class), ("schedulerName", &shares.scheduler)] {
        if let Some(value) = value {
            map_at(pod, &["spec"]).insert(key.into(), value.as_str().into());
        }
    }

    match &shares.mode {
        ModePlan::Attach(plan) => {
            attach::apply(pod, &shares.booking, plan);
            None
        }
        ModePlan::Dra(plan) => Some(dra::apply(pod, &shares.booking, plan)),
    }
}

/// Makes each rewrite to the JSON, in order. `parse::PodRewriter` does the same to a typed pod.
pub fn rewrite(document: &mut PodDocument, rewrites: &[Rewrite]) {
    let pod = &mut document.edited;
    let of_containers = rewrites.iter().filter_map(|rewrite| Some((rewrite.container()?, rewrite)));
    edit_containers(pod, of_containers, |container, rewrite| match rewrite {
        Rewrite::SetResource { name, amount, .. } => json::set_resource(container, name, *amount),
        Rewrite::RemoveResource { name, .. } => json::remove_resource(container, name),
        Rewrite::SetVariable { name, value, .. } => json::set_variable(container, name, value),
        Rewrite::SetAnnotation { .. } | Rewrite::SetScheduler(_) | Rewrite::RemoveAliquotClaim => {}
    });
    for rewrite in rewrites {
        match rewrite {
            Rewrite::SetAnnotation { key, value } => {
                json::annotations(pod).insert(key.clone(), value.as_str().into());
            }
            Rewrite::SetResource { .. } | Rewrite::RemoveResource { .. } | Rewrite::SetVariable { .. } => {}
            Rewrite::SetScheduler(name) => {
                map_at(pod, &["spec"]).insert("schedulerName".into(), name.as_str().into());
            }
            Rewrite::RemoveAliquotClaim => {
                json::remove_items(pod, "/spec/resourceClaims", |name| name == POD_CLAIM);
                for container in json::user_containers(pod) {
                    json::remove_items(container, "/resources/claims", |name| name == POD_CLAIM);
                }
            }
        }
    }
}

/// Tells NVIDIA's runtime to give no card to the ephemeral containers with these names.
pub fn hide_cards_from_ephemeral(document: &mut PodDocument, names: &HashSet<String>) {
    let Some(Value::Array(containers)) = document.edited.pointer_mut("/spec/ephemeralContainers") else {
        return;
    };
    for container in containers {
        if names.contains(name_of(container)) {
            json::set_variable(container, VISIBLE_DEVICES, NO_DEVICES);
        }
    }
}

/// Writes the booking and each tenant's policy, in place of anything that an earlier admission recorded.
fn record_booking(pod: &mut Value, SharePlan { booking, charges, .. }: &SharePlan) {
    json::remove_key(pod, "/metadata/labels", TEMPLATE_LABEL);
    let annotations = json::annotations(pod);
    annotations.retain(|key, _| {
        !key.starts_with(POLICY_PREFIX) && ![CHANGED_RESOURCES, CHARGED_AS, HOLD].contains(&key.as_str())
    });
    annotations.insert(BOOKING.into(), injected::encode_booking(booking).into());
    for tenant in &booking.tenants {
        annotations.insert(injected::policy_key(&tenant.container), policy::encode(tenant.share).into());
    }
    if let Some(mib) = charges.assumed_card_mib {
        annotations.insert(CHARGED_AS.into(), mib.to_string().into());
    }
}

/// Records which resources this admission adds and removes, so that a later one can undo those changes.
fn record_changed_resources(pod: &mut Value, shares: &SharePlan) {
    let mut changed = shares.charges.resources.clone();
    if let ModePlan::Dra(plan) = &shares.mode {
        for (container, cards) in &plan.obsolete_cards {
            changed.entry(container.clone()).or_default().insert(plan.card_resource.clone(), *cards);
        }
    }
    if !changed.is_empty() {
        json::annotations(pod).insert(CHANGED_RESOURCES.into(), json!(changed).to_string().into());
    }
}
