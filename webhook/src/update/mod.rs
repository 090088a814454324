//! Changes to a pod that exists. Its shares may move within its booking, and nothing else of aliquot's may.

use aliquot_cluster::json::{entries, string};
use aliquot_cluster::names::{BOOKING, TEMPLATE_LABEL};
use aliquot_cluster::{Booking, Card, Mode, Stage, Tenant};
use aliquot_share::{Cores, Memory, Share, policy};
use serde_json::{Value, json};

use crate::admit::Surroundings;
use crate::pod::{self, INSTALLER, items, map_at, name_of};
use crate::refusal::Refusal;
use crate::request::{self, Annotation, keys};
use crate::rules::Rules;
use crate::{attach, foreign, marks};

/// The pod as it is to be stored, with a new policy for each share that has changed.
pub fn update(old: &Value, mut new: Value, rules: &Rules, around: Surroundings) -> Result<Value, Refusal> {
    take_away_again(old, &mut new, rules, around)?;
    let (before, after) = (&old["metadata"]["annotations"], new["metadata"]["annotations"].clone());
    let changed =
        || entries(before).chain(entries(&after)).map(|it| it.0).filter(|&key| before[key] != after[key]);

    if old["metadata"]["labels"][TEMPLATE_LABEL] != new["metadata"]["labels"][TEMPLATE_LABEL] {
        return Err(Refusal::Forged(format!("the label {TEMPLATE_LABEL}")));
    }
    if marks::first(old).is_some() && installer_image(old) != installer_image(&new) {
        return Err(Refusal::Forged(format!("the image of {INSTALLER}")));
    }
    if changed().any(|key| key.to_lowercase().starts_with(keys::DOMAIN) && !after[key].is_null()) {
        keys::check(&new)?;
    }
    let is_fixed = |key: &&str| keys::ANNOTATIONS.contains(key) && ![keys::MEMORY, keys::CORES].contains(key);
    if let Some(key) = changed().find(is_fixed) {
        return Err(Refusal::Fixed(format!("the annotation {key}")));
    }

    let is_resized = changed().any(|key| [keys::MEMORY, keys::CORES].contains(&key));
    let wanted = if is_resized { resize(old, &new, around)? } else { json!({}) };
    // On a second pass the marks are already as they are wanted.
    if let Some(key) = changed().find(|&key| marks::is_mark(key) && wanted.get(key) != Some(&after[key])) {
        return Err(Refusal::Forged(format!("the annotation {key}")));
    }
    for (key, value) in entries(&wanted) {
        map_at(&mut new, &["metadata", "annotations"]).insert(key.into(), value.clone());
    }
    Ok(new)
}

/// Applying a pod's manifest again brings back what admission took away, which the API server would refuse.
fn take_away_again(old: &Value, new: &mut Value, rules: &Rules, around: Surroundings) -> Result<(), Refusal> {
    let Some(booking) =
        Booking::of_pod(old).filter(|_| new["spec"].is_object() && old["spec"] != new["spec"])
    else {
        return Ok(());
    };
    let mut translated = new.clone();
    foreign::translate(&mut translated, rules, around.namespace)?;
    let (key, was_retired) =
        (&rules.card_resource, translated["spec"]["schedulerName"] != new["spec"]["schedulerName"]);
    new["spec"] = translated["spec"].take();
    if was_retired {
        new["spec"]["schedulerName"] = old["spec"]["schedulerName"].clone();
    }
    for container in pod::containers_mut(new).filter(|_| rules.mode_for(old) == Mode::Dra) {
        let tenant = booking.tenants.iter().find(|tenant| tenant.container == name_of(container));
        if tenant.is_some_and(|tenant| pod::resource(container, key) == Some(tenant.cards.to_string())) {
            pod::remove_resource(container, key);
        }
    }
    Ok(())
}

fn installer_image(pod: &Value) -> Option<&Value> {
    items(&pod["spec"]["initContainers"]).iter().find(|it| name_of(it) == INSTALLER).map(|it| &it["image"])
}

/// The marks for the shares that the annotations now give. What they leave out is as it was admitted.
fn resize(old: &Value, new: &Value, around: Surroundings) -> Result<Value, Refusal> {
    let memory = Annotation::<Memory>::read(new, keys::MEMORY)?;
    let cores = Annotation::<Cores>::read(new, keys::CORES)?;
    let booking = Booking::of_pod(old).unwrap_or_else(|| booking_from_policies(old));
    let is_tenant = |name: &str| booking.tenants.iter().any(|tenant| tenant.container == name);
    let is_newcomer = |name: &&str| !is_tenant(name) && (memory.names(name) || cores.names(name));
    if let Some(name) = pod::containers(new).map(name_of).find(is_newcomer) {
        return Err(Refusal::Fixed(format!("whether container {name:?} has a share")));
    }
    if booking.tenants.is_empty() {
        let asks_for_share = memory.is_for_all() || cores.is_for_all();
        return if asks_for_share {
            Err(Refusal::Fixed("whether it has a share".into()))
        } else {
            Ok(json!({}))
        };
    }

    let nodes = around.nodes.iter().filter(|node| node.is_selected_by(old));
    let cards = Vec::from_iter(nodes.flat_map(|node| &node.cards));
    let recorded = old["metadata"]["annotations"].get(BOOKING).cloned();
    let mut wanted = json!({ BOOKING: recorded.unwrap_or_else(|| json!(booking).to_string().into()) });
    for tenant in &booking.tenants {
        let (name, admitted) = (&tenant.container, tenant.share);
        let share = Share {
            memory: memory.value_for(name).or(admitted.memory),
            cores: cores.value_for(name).or(admitted.cores),
            ..admitted
        };
        hold_to_booking(tenant, share, &cards)?;
        wanted[marks::policy_key(name)] = policy::encode(share).into();
    }
    Ok(wanted)
}

fn hold_to_booking(tenant: &Tenant, share: Share, cards: &[&Card]) -> Result<(), Refusal> {
    let past =
        |admitted, asked| Err(Refusal::PastBooking { container: tenant.container.clone(), admitted, asked });
    if let Some((asked, admitted)) = share.cores.zip(tenant.share.cores).filter(|(asked, most)| asked > most)
    {
        return past(format!("{admitted} of a card's time"), asked.to_string());
    }
    match share.memory.zip(tenant.share.memory) {
        Some((asked, admitted)) if request::exceeds(asked, admitted, cards) != Some(false) => {
            past(format!("{admitted} of memory"), asked.to_string())
        }
        _ => Ok(()),
    }
}

/// For a pod from a webhook that recorded no booking, and so allowed no change.
fn booking_from_policies(pod: &Value) -> Booking {
    let tenant = |(container, text): (&str, &str)| {
        let share = policy::decode(text.as_bytes()).ok()?;
        Some(Tenant::new(container, Stage::Lasting, share, 1))
    };
    Booking::new(marks::policies(pod).filter_map(tenant).collect(), false)
}

/// The pod with its new ephemeral containers kept from the cards and from aliquot's volumes.
pub fn add_ephemeral(old: &Value, mut new: Value) -> Result<Value, Refusal> {
    let is_known =
        |name: &str| items(&old["spec"]["ephemeralContainers"]).iter().any(|it| name_of(it) == name);
    if marks::first(old).is_none() || !new["spec"]["ephemeralContainers"].is_array() {
        return Ok(new);
    }
    for container in pod::list_at(&mut new["spec"], "ephemeralContainers") {
        if is_known(name_of(container)) {
            continue;
        }
        let mount = items(&container["volumeMounts"]).iter().find(|mount| attach::is_ours(mount));
        let shows_cards = |it: &&Value| name_of(it) == pod::VISIBLE_DEVICES && string(&it["value"]) != "void";
        let variable = items(&container["env"]).iter().find(shows_cards);
        let mount = mount.map(|mount| format!("mounts the volume {}", name_of(mount)));
        if let Some(fault) = mount.or(variable.map(|_| format!("sets {}", pod::VISIBLE_DEVICES))) {
            return Err(Refusal::Ephemeral { container: name_of(container).into(), fault });
        }
        pod::set_variable(container, pod::VISIBLE_DEVICES, "void");
    }
    Ok(new)
}

#[cfg(test)]
mod tests;
