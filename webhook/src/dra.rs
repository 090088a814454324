//! dra mode: the pod gets a claim, from a template that is named after its content.
//!
//! Each of the pod's cards is booked by one request, for all its containers together. Requests never have
//! a `count`, which crashes the scheduler of 1.34 when each card has a slice of its own.

use aliquot_cluster::json::string;
use aliquot_cluster::names::{self, DRIVER, POD_CLAIM, TEMPLATE_LABEL};
use aliquot_cluster::{Booking, Card};
use aliquot_share::Memory;
use serde_json::{Value, json};

use crate::pod::{self, items, list_at, map_at, name_of};
use crate::refusal::Refusal;
use crate::request::{Choice, Placement};
use crate::rules::Rules;
use crate::{attach, marks};

pub const TEMPLATE_PREFIX: &str = "aliquot-share-";
/// Kubernetes' limit for one request.
const MOST_ALTERNATIVES: usize = 8;

/// Takes out the claim of an earlier pass, and refuses any other way to one of aliquot's.
pub fn take_back(pod: &mut Value) -> Result<(), Refusal> {
    let is_ours = |claim: &Value| name_of(claim) == POD_CLAIM;
    // The claim controller puts this between the pod's name and five random characters, and may cut it.
    let is_generated = |name: &str| {
        let Some((front, random)) = name.rsplit_once("-aliquot") else { return false };
        let cut = random.len().checked_sub(5).and_then(|length| random.get(..length));
        !front.is_empty() && cut.is_some_and(|cut| "-share-".starts_with(cut))
    };
    for claim in items(&pod["spec"]["resourceClaims"]).iter().filter(|claim| !is_ours(claim)) {
        if string(&claim["resourceClaimTemplateName"]).starts_with(TEMPLATE_PREFIX)
            || is_generated(string(&claim["resourceClaimName"]))
        {
            return Err(Refusal::OwnClaim(format!("the pod's claim {:?}", name_of(claim))));
        }
    }
    pod.get_mut("spec").into_iter().for_each(|spec| pod::remove_items(spec, "resourceClaims", is_ours));
    for resources in pod::containers_mut(pod).filter_map(|container| container.get_mut("resources")) {
        pod::remove_items(resources, "claims", is_ours);
    }
    Ok(())
}

/// Gives the pod its claim, and returns the template. `cards` has one of each size that it could land on.
pub fn claim(
    pod: &mut Value,
    booking: &Booking,
    choice: &Choice,
    cards: &[&Card],
    rules: &Rules,
) -> Result<Value, Refusal> {
    if let Some(node) = pod["spec"]["nodeName"].as_str().filter(|name| !name.is_empty()) {
        return Err(Refusal::Unscheduled(node.to_owned()));
    }
    // Kueue admits only exact requests.
    let may_have_alternatives = !pod::is_managed_by_kueue(pod);
    let placement = choice.placement.unwrap_or(rules.placement);
    let slots = Vec::from_iter((0..booking.slots()).map(names::card_request));

    let is_not_held = format!("{} <= {}", attribute("leastPriority"), pod::priority(pod));

    let mut requests = Vec::new();
    for (slot, name) in (0..).zip(&slots) {
        let mut ways = ways_to_book(booking, slot, cards, may_have_alternatives)?;
        // With several cards, every alternative would multiply the scheduler's search.
        if may_have_alternatives && slots.len() == 1 {
            ways = in_order_of_preference(&ways, placement);
        }
        let request = |Way { capacity, selectors }: Way| {
            let own = Vec::from_iter(selectors.into_iter().chain([is_not_held.clone()])).join(" && ");
            let selectors = [own].into_iter().chain(choice.selectors());
            let selectors = selectors.map(|it| object([("cel", object([("expression", it.into())]))]));
            object([
                ("deviceClassName", DRIVER.into()),
                ("selectors", selectors.collect()),
                ("capacity", object([("requests", capacity)])),
            ])
        };
        let mut ways = Vec::from_iter(ways.into_iter().map(request));
        let asked = if ways.len() == 1 {
            ("exactly", ways.remove(0))
        } else {
            (1..).zip(&mut ways).for_each(|(rank, way)| way["name"] = format!("choice-{rank}").into());
            ("firstAvailable", ways.into())
        };
        requests.push(object([("name", name.as_str().into()), asked]));
    }

    let on_first_card = Vec::from_iter((0..booking.tenants.len()).map(names::tenant_request));
    let nothing = json!({ "requests": { "memory": "0", "cores": "0", "seats": "0" } });
    let passenger =
        |name| json!({ "name": name, "exactly": { "deviceClassName": DRIVER, "capacity": nothing } });
    requests.extend(on_first_card[1..].iter().map(passenger));
    let constraints = [("matchAttribute", &on_first_card), ("distinctAttribute", &slots)]
        .into_iter()
        .filter(|(_, requests)| requests.len() > 1)
        .map(|(kind, requests)| json!({ "requests": requests, kind: format!("{DRIVER}/uuid") }));
    let devices = object([
        ("requests", requests.into()),
        ("constraints", constraints.collect()),
        ("config", json!([{ "opaque": { "driver": DRIVER, "parameters": booking } }])),
    ]);
    let spec = object([("spec", object([("devices", devices)]))]);
    let digest =
        ring::digest::digest(&ring::digest::SHA256, &serde_json::to_vec(&spec).expect("it is plain JSON"));
    let name = digest.as_ref()[..12]
        .iter()
        .fold(TEMPLATE_PREFIX.to_owned(), |name, byte| format!("{name}{byte:02x}"));

    attach::detach(pod);
    marks::remove_card_resource(pod, booking, &rules.card_resource);
    for container in pod::containers_mut(pod) {
        if let Some(index) = booking.tenants.iter().position(|it| it.container == name_of(container)) {
            let claim = json!({ "name": POD_CLAIM, "request": on_first_card[index] });
            list_at(&mut container["resources"], "claims").push(claim);
        }
    }
    let claim = json!({ "name": POD_CLAIM, "resourceClaimTemplateName": name });
    list_at(&mut pod["spec"], "resourceClaims").push(claim);
    map_at(pod, &["metadata", "labels"]).insert(TEMPLATE_LABEL.into(), name.as_str().into());
    let mut template = json!({ "apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": { "name": name } });
    template["spec"] = spec;
    Ok(template)
}

/// `json!` would copy each value, and the alternatives are large.
fn object<const N: usize>(fields: [(&str, Value); N]) -> Value {
    Value::from_iter(fields)
}

/// What to book on the cards that the selectors pass.
#[derive(Clone)]
struct Way {
    capacity: Value,
    selectors: Vec<String>,
}

fn attribute(name: &str) -> String {
    format!("device.attributes[{DRIVER:?}].{name}")
}

/// A part of a card is a different amount on each size of card. The smallest sizes come first.
fn ways_to_book(
    booking: &Booking,
    slot: u64,
    cards: &[&Card],
    may_be_several: bool,
) -> Result<Vec<Way>, Refusal> {
    let way = |card: &Card, selectors| {
        let room = booking.room_on(slot, card);
        let capacity = json!({
            "memory": format!("{}Mi", room.memory_mib),
            "cores": room.cores.to_string(),
            "seats": room.seats.to_string(),
        });
        Way { capacity, selectors }
    };
    let Some(relative) =
        booking.on(slot).find(|tenant| !matches!(tenant.share.memory, Some(Memory::Size(_))))
    else {
        return Ok(vec![way(cards.first().unwrap_or(&&Card::default()), Vec::new())]);
    };

    let mut cards = cards.to_vec();
    cards.sort_by_key(|card| card.usable_mib);
    let largest = cards.last().ok_or_else(|| marks::no_card_known(relative))?;
    if !may_be_several {
        return Ok(vec![way(largest, vec![format!("{} <= {}", attribute("usableMiB"), largest.usable_mib)])]);
    }
    // Past the limit, smaller cards go with the smallest size that has an alternative, and book as much.
    let sizes = &cards[cards.len().saturating_sub(MOST_ALTERNATIVES)..];
    let way_for = |(index, card): (usize, &&Card)| {
        let comparison = if index == 0 { "<=" } else { "==" };
        way(card, vec![format!("{} {comparison} {}", attribute("usableMiB"), card.usable_mib)])
    };
    Ok(sizes.iter().enumerate().map(way_for).collect())
}

/// The scheduler takes the first alternative that fits, and each agent ranks its node's cards from 0.
/// Every step widens the last, so a card is found even while ranks are changing.
fn in_order_of_preference(ways: &[Way], placement: Placement) -> Vec<Way> {
    let rank = match placement {
        Placement::Pack => attribute("packRank"),
        Placement::Spread => attribute("spreadRank"),
        Placement::Any => return ways.to_vec(),
    };
    let steps = MOST_ALTERNATIVES / ways.len();
    let narrowed = |step: usize| {
        let selector = (step + 1 < steps).then(|| format!("{rank} <= {step}"));
        ways.iter().cloned().map(move |mut way| {
            way.selectors.extend(selector.clone());
            way
        })
    };
    (0..steps).flat_map(narrowed).collect()
}
