//! What the webhook leaves in a pod: the policies, the booking, and the resources that quotas count.

use std::collections::BTreeMap;

use aliquot_cluster::json::{entries, string};
use aliquot_cluster::names::{BOOKING, CHARGED_AS, HOLD, POLICY_PREFIX, TEMPLATE_LABEL};
use aliquot_cluster::{Booking, Card, Tenant};
use aliquot_share::{Memory, policy};
use serde_json::{Value, json};

use crate::pod::{self, map_at, name_of};
use crate::refusal::Refusal;
use crate::request::{keys, resource};

pub const INSTALLER_IMAGE: &str = "installer.aliquot.dev/image";
/// The resources that the webhook added to each container, and the count of cards that it took away. A
/// second pass starts from what the user wrote.
const WRITTEN: &str = "booking.aliquot.dev/resources";

type Written = BTreeMap<String, BTreeMap<String, u64>>;

/// Whether only the webhook may write this annotation.
pub fn is_mark(key: &str) -> bool {
    key.starts_with(POLICY_PREFIX) || [BOOKING, CHARGED_AS, HOLD, WRITTEN, INSTALLER_IMAGE].contains(&key)
}

/// The first mark that a pod has, for a message.
pub fn first(pod: &Value) -> Option<String> {
    let annotation = pod::keys(&pod["metadata"]["annotations"]).find(|key| is_mark(key));
    let label = pod["metadata"]["labels"].get(TEMPLATE_LABEL).map(|_| format!("the label {TEMPLATE_LABEL}"));
    annotation.map(|key| format!("the annotation {key}")).or(label)
}

/// Takes back the resources of an earlier pass, and gives the containers that had a share then. Marks
/// that a user made up can only take away what is then worked out again.
pub fn take_back(pod: &mut Value, card_resource: &str) -> Vec<String> {
    let annotations = &pod["metadata"]["annotations"];
    let earlier = pod::keys(annotations).filter_map(|key| key.strip_prefix(POLICY_PREFIX));
    let earlier = earlier.map(str::to_owned).collect();
    let written = written(pod);
    for container in pod::containers_mut(pod) {
        for (key, &amount) in written.get(name_of(container)).into_iter().flatten() {
            let present = aliquot_cluster::json::quantity(&container["resources"]["limits"][key]);
            if key == card_resource && present.is_none() {
                pod::set_resource(container, key, amount);
            } else if keys::RESOURCES.contains(&key.as_str()) && present == Some(amount as f64) {
                pod::remove_resource(container, key);
            }
        }
    }
    earlier
}

/// Replaces the policies and the booking.
pub fn record(pod: &mut Value, booking: &Booking) {
    let annotations = map_at(pod, &["metadata", "annotations"]);
    annotations.retain(|key, _| {
        !key.starts_with(POLICY_PREFIX) && ![WRITTEN, HOLD, CHARGED_AS].contains(&key.as_str())
    });
    for tenant in &booking.tenants {
        annotations.insert(policy_key(&tenant.container), policy::encode(tenant.share).into());
    }
    annotations.insert(BOOKING.into(), json!(booking).to_string().into());
    pod.pointer_mut("/metadata/labels")
        .and_then(Value::as_object_mut)
        .map(|labels| labels.remove(TEMPLATE_LABEL));
}

pub fn policy_key(container: &str) -> String {
    format!("{POLICY_PREFIX}{container}")
}

/// Gives each tenant the resources that it lacks. A part is charged as that of the largest card.
pub fn write_resources(pod: &mut Value, booking: &Booking, cards: &[&Card]) -> Result<(), Refusal> {
    let largest = cards.iter().max_by_key(|card| card.usable_mib);
    let (mut written, mut charged_as) = (Written::new(), None);
    for container in pod::containers_mut(pod) {
        // No node's totals include a card in MIG mode.
        let tenant = booking.tenants.iter().find(|it| it.container == name_of(container));
        let Some(tenant) = tenant.filter(|_| !resource::asks_for_mig(container)) else { continue };
        let mib = match (tenant.share.memory, largest) {
            (Some(Memory::Size(size)), _) => size.mib(),
            (_, Some(card)) => {
                charged_as = Some(card.usable_mib.to_string());
                booking.mib_of(tenant, card)
            }
            (_, None) => return Err(no_card_known(tenant)),
        };
        for (key, each) in [(keys::MEMORY_MIB, mib), (keys::CORES, tenant.cores()), (keys::CARDS, 1)] {
            if each > 0 && pod::resource(container, key).is_none() {
                pod::set_resource(container, key, each * tenant.cards);
                written.entry(tenant.container.clone()).or_default().insert(key.into(), each * tenant.cards);
            }
        }
    }
    map_at(pod, &["metadata", "annotations"]).extend(charged_as.map(|mib| (CHARGED_AS.into(), mib.into())));
    note(pod, written);
    Ok(())
}

/// Takes the resource for cards away, where nothing hands it out.
pub fn remove_card_resource(pod: &mut Value, booking: &Booking, key: &str) {
    let mut removed = Written::new();
    for container in pod::containers_mut(pod).filter(|it| pod::resource(it, key).is_some()) {
        if let Some(tenant) = booking.tenants.iter().find(|it| it.container == name_of(container)) {
            pod::remove_resource(container, key);
            removed.insert(tenant.container.clone(), [(key.to_owned(), tenant.cards)].into());
        }
    }
    note(pod, removed);
}

fn written(pod: &Value) -> Written {
    serde_json::from_str(string(&pod["metadata"]["annotations"][WRITTEN])).unwrap_or_default()
}

fn note(pod: &mut Value, more: Written) {
    let mut all = written(pod);
    more.into_iter().for_each(|(container, amounts)| all.entry(container).or_default().extend(amounts));
    if !all.is_empty() {
        map_at(pod, &["metadata", "annotations"]).insert(WRITTEN.into(), json!(all).to_string().into());
    }
}

pub fn no_card_known(tenant: &Tenant) -> Refusal {
    let asked = tenant.share.memory.map_or("a whole card".into(), |part| format!("{part} of a card"));
    Refusal::NoCardKnown { container: tenant.container.clone(), asked }
}

/// Each container's present policy.
pub fn policies(pod: &Value) -> impl Iterator<Item = (&str, &str)> {
    let annotations = entries(&pod["metadata"]["annotations"]);
    annotations.filter_map(|(key, text)| Some((key.strip_prefix(POLICY_PREFIX)?, string(text))))
}
