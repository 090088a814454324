//! What is allowed, but is probably not what a pod's author meant.

use std::collections::BTreeSet;

use aliquot_cluster::json::{items, string};
use aliquot_cluster::names::{BOOKING, POD_CLAIM};
use aliquot_cluster::{Booking, Card, Mode};
use aliquot_share::Memory;
use serde_json::Value;

use super::Surroundings;
use crate::pod::{self, INSTALLER, name_of};
use crate::request::keys;
use crate::rules::Rules;

/// For a pod that would stay pending even in an empty cluster.
pub fn hopes_in_vain(
    booking: &Booking,
    offers: &[Vec<&Card>],
    rules: &Rules,
    around: Surroundings,
) -> Option<String> {
    if around.nodes.is_empty() && rules.expected_cards.is_empty() {
        let needs_agent = rules.write_resources || rules.mode == Mode::Dra;
        return needs_agent.then(|| "no node offers a card yet, so the pod will wait".into());
    }
    let Some(largest) = offers.iter().flatten().max_by_key(|card| card.usable_mib) else {
        let models =
            BTreeSet::from_iter(around.nodes.iter().flat_map(|node| &node.cards).map(|it| &it.model));
        return Some(format!(
            "no card is of the model or on the node that the pod asks for; there are {models:?}"
        ));
    };
    // In attach mode each container is given cards of its own.
    let alone = |tenant| Booking::new(vec![Clone::clone(tenant)], false);
    let parts = match rules.mode {
        Mode::Attach => booking.tenants.iter().map(alone).collect(),
        Mode::Dra => vec![booking.clone()],
    };
    parts.iter().find_map(|part| {
        let holders =
            |cards: &[&Card], slot| cards.iter().filter(|it| it.could_hold(part.room_on(slot, it))).count();
        // Later slots need no more than earlier ones, so counting is enough.
        if offers.iter().any(|cards| (0..part.slots()).all(|slot| holders(cards, slot) as u64 > slot)) {
            return None;
        }
        let wanted = part.room_on(0, largest);
        Some(if offers.iter().any(|cards| holders(cards, 0) > 0) {
            format!("no node has {} cards that could hold this share, so the pod will wait", part.slots())
        } else {
            format!(
                "no card could ever hold {} MiB and {} cores: the largest has {} MiB and {} cores to give",
                wanted.memory_mib,
                wanted.cores,
                largest.usable_mib.min(largest.room.memory_mib),
                largest.room.cores
            )
        })
    })
}

/// `kubectl debug` makes such a copy, whose resources say only what the original was charged.
pub fn stripped_copy(pod: &Value) -> Option<String> {
    let has = |list: &str, name| items(&pod["spec"][list]).iter().any(|item| name_of(item) == name);
    let was_admitted = has("resourceClaims", POD_CLAIM) || has("initContainers", INSTALLER);
    (was_admitted && pod["metadata"]["annotations"].get(BOOKING).is_none()).then(|| {
        "this is a copy of a pod without its annotations, so its share may differ; give kubectl debug --keep-annotations".into()
    })
}

pub fn surprises(pod: &Value, booking: &Booking, offers: &[Vec<&Card>], rules: &Rules) -> Vec<String> {
    let (annotations, mut warnings) = (&pod["metadata"]["annotations"], Vec::new());
    let is_booked = rules.write_resources || rules.mode == Mode::Dra;
    if let Some(tenant) =
        booking.tenants.iter().find(|it| is_booked && it.share.memory.is_none() && it.cores() % 100 > 0)
    {
        let name = &tenant.container;
        warnings.push(format!(
            "container {name:?} has no memory share, so it books all of a card's; add {}",
            keys::MEMORY
        ));
    }

    let main = string(&annotations["kubectl.kubernetes.io/default-container"]);
    let is_one_value = |key| annotations[key].as_str().is_some_and(|text| !text.contains('='));
    if is_one_value(keys::MEMORY)
        && pod::containers(pod).any(|container| name_of(container) == main)
        && booking.tenants.iter().all(|tenant| tenant.container != main)
    {
        let first = &booking.tenants[0].container;
        warnings.push(format!("the share goes to container {first:?}, and not to the default one, {main:?}"));
    }

    let is_relative = booking.tenants.iter().any(|it| !matches!(it.share.memory, Some(Memory::Size(_))));
    let largest = offers
        .iter()
        .flatten()
        .max_by_key(|card| card.usable_mib)
        .filter(|_| is_relative && rules.write_resources);
    let charge = largest.map_or(0, |card| booking.room_on(0, card).memory_mib);
    if let Some(cards) =
        offers.iter().find(|cards| cards.iter().map(|it| it.room.memory_mib).sum::<u64>() < charge)
    {
        warnings.push(format!(
            "the share is charged as {charge} MiB, which keeps it off nodes of {}; write a size, or {}",
            cards[0].model,
            keys::CARD_MODEL
        ));
    }
    warnings
}
