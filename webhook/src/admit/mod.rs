//! From a new pod to the pod as it is to be stored.

mod warnings;

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use aliquot_cluster::json::string;
use aliquot_cluster::names::POD_CLAIM;
use aliquot_cluster::{Booking, Card, Mode};
use aliquot_share::locations::{BOARD_DIR, LEDGER_DIR, LIBRARY_DIR, POLICY_DIR, PRELOAD_LIST};
use serde_json::Value;

use crate::node::Node;
use crate::pod::{self, items, map_at, name_of};
use crate::refusal::Refusal;
use crate::request::{self, Choice, Namespace, Request, resource};
use crate::rules::Rules;
use crate::{attach, dra, foreign, marks};

/// With these, a claim stays within the 32 requests and devices that Kubernetes allows.
const MOST_TENANTS: usize = 16;
const MOST_CARDS: u64 = 16;

/// What is known of the cluster.
#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    pub nodes: &'a [&'a Node],
    pub namespace: &'a Namespace,
}

#[derive(Debug, Default)]
pub struct Admitted {
    pub pod: Value,
    /// What its author should be told.
    pub warnings: Vec<String>,
    /// The ResourceClaimTemplate that it needs.
    pub template: Option<Value>,
}

pub fn admit(mut pod: Value, rules: &Rules, around: Surroundings) -> Result<Admitted, Refusal> {
    let is_copy = warnings::stripped_copy(&pod);
    let earlier = marks::take_back(&mut pod, &rules.card_resource);
    dra::take_back(&mut pod)?;
    let mut warnings = foreign::translate(&mut pod, rules, around.namespace)?;
    let Request { tenants, warnings: more } = request::read(&pod, rules, around.namespace, &earlier)?;
    warnings.extend(more);
    let choice = Choice::read(&pod, rules.foreign.compatibility)?;
    if tenants.is_empty() {
        let unused = choice.keys.iter().filter(|key| key.starts_with(request::keys::DOMAIN));
        warnings.extend(unused.map(|key| format!("{key} has no effect, since the pod asks for no share")));
        return marks::first(&pod)
            .map_or(Ok(Admitted { pod, warnings, template: None }), |mark| Err(Refusal::Forged(mark)));
    }

    warnings.extend(is_copy);
    let mode = rules.mode_for(&pod);
    let booking = Booking::new(tenants, choice.is_exclusive && mode == Mode::Dra);
    if mode == Mode::Dra && (booking.tenants.len() > MOST_TENANTS || booking.slots() > MOST_CARDS) {
        return Err(Refusal::TooMany { most_tenants: MOST_TENANTS, most_cards: MOST_CARDS });
    }
    let offers = offers(&pod, &choice, rules, around);
    let cards = cards_to_reckon_with(&offers, rules, around);
    booking.tenants.iter().try_for_each(|tenant| around.namespace.hold_to_maximum(tenant, &cards))?;
    refuse_mounts_in_our_places(&pod, &booking)?;
    if mode == rules.mode {
        warnings.extend(warnings::hopes_in_vain(&booking, &offers, rules, around));
        warnings.extend(warnings::surprises(&pod, &booking, &offers, rules));
    }

    marks::record(&mut pod, &booking);
    if rules.write_resources {
        marks::write_resources(&mut pod, &booking, &cards)?;
    }
    let template = match mode {
        Mode::Attach => {
            let unmet =
                |key| format!("{key} has no effect in attach mode, where the device plugin chooses the card");
            warnings.extend(choice.keys.iter().map(unmet));
            attach::attach(&mut pod, &booking.tenants, rules).map(|()| None)?
        }
        Mode::Dra => Some(dra::claim(&mut pod, &booking, &choice, &cards, rules)?),
    };
    if rules.strict {
        hide_cards_from_the_rest(&mut pod, &booking, rules);
    }
    let spec = map_at(&mut pod, &["spec"]);
    if let Some(class) = &rules.runtime_class {
        spec.entry("runtimeClassName").or_insert(class.as_str().into());
    }
    let names_no_scheduler = spec.get("schedulerName").is_none_or(|name| name == pod::DEFAULT_SCHEDULER);
    if let Some(name) = rules.scheduler_name.as_deref().filter(|_| names_no_scheduler) {
        spec.insert("schedulerName".into(), name.into());
    }
    Ok(Admitted { pod, warnings, template })
}

/// The cards that a pod could land on, node by node. An expected card stands for a node full of them.
fn offers<'a>(
    pod: &Value,
    choice: &Choice,
    rules: &'a Rules,
    around: Surroundings<'a>,
) -> Vec<Vec<&'a Card>> {
    let is_allowed = |card: &&Card| rules.mode == Mode::Attach || choice.allows(card);
    let nodes = around.nodes.iter().filter(|node| node.is_selected_by(pod));
    let present = nodes.map(|node| Vec::from_iter(node.cards.iter().filter(is_allowed)));
    let expected = rules.expected_cards.iter().filter(is_allowed).map(|card| vec![card; MOST_CARDS as usize]);
    present.chain(expected).filter(|cards| !cards.is_empty()).collect()
}

/// One card of each size that is on offer. If none is, any card gives the warned pod a size.
fn cards_to_reckon_with<'a>(
    offers: &[Vec<&'a Card>],
    rules: &'a Rules,
    around: Surroundings<'a>,
) -> Vec<&'a Card> {
    let mut sizes = BTreeSet::new();
    let mut is_new_size = |card: &&Card| sizes.insert(card.usable_mib);
    if offers.is_empty() {
        let present = around.nodes.iter().flat_map(|node| &node.cards);
        return present.chain(&rules.expected_cards).filter(&mut is_new_size).collect();
    }
    offers.iter().flatten().copied().filter(is_new_size).collect()
}

fn refuse_mounts_in_our_places(pod: &Value, booking: &Booking) -> Result<(), Refusal> {
    let is_tenant = |container: &&Value| booking.tenants.iter().any(|it| it.container == name_of(container));
    for container in pod::containers(pod).filter(is_tenant) {
        for mount in items(&container["volumeMounts"]).iter().filter(|mount| !attach::is_ours(mount)) {
            let path = string(&mount["mountPath"]);
            let places = [LIBRARY_DIR, PRELOAD_LIST, POLICY_DIR, LEDGER_DIR, BOARD_DIR];
            if places.iter().any(|ours| as_the_runtime_reads(path).starts_with(ours)) {
                return Err(Refusal::MountTaken { container: name_of(container).into(), path: path.into() });
            }
        }
    }
    Ok(())
}

fn as_the_runtime_reads(path: &str) -> PathBuf {
    let mut plain = PathBuf::from("/");
    for part in Path::new(path).components() {
        match part {
            Component::Normal(name) => plain.push(name),
            Component::ParentDir => _ = plain.pop(),
            _ => {}
        }
    }
    plain
}

/// CUDA images ask for every card, and NVIDIA's runtime would give them all, with no limit.
fn hide_cards_from_the_rest(pod: &mut Value, booking: &Booking, rules: &Rules) {
    for container in pod::containers_mut(pod) {
        let has_card = booking.tenants.iter().any(|tenant| tenant.container == name_of(container))
            || resource::card_key(container, &rules.card_resource).is_some()
            || !items(&container["resources"]["claims"]).is_empty();
        // The CDI spec hides them from a tenant too, but a runtime that has CDI turned off ignores it.
        let has_our_claim =
            items(&container["resources"]["claims"]).iter().any(|it| name_of(it) == POD_CLAIM);
        if has_card && !has_our_claim {
            // The pod's own value would win over the device plugin's.
            pod::remove_variable(container, pod::VISIBLE_DEVICES);
        } else {
            pod::set_variable(container, pod::VISIBLE_DEVICES, "void");
        }
    }
}

#[cfg(test)]
mod attach_tests;
#[cfg(test)]
mod booking_tests;
#[cfg(test)]
pub mod fixtures;
