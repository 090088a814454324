//! Plans a change to a pod that already exists.
//!
//! A user may change a pod's memory and cores annotations, up to the booking with which the pod was admitted.
//! The webhook then rewrites the tenants' policies, which reach the running containers. Every other field of
//! aliquot's is fixed.

use std::collections::BTreeMap;

use aliquot_cluster::names::{BOOKING, TEMPLATE_LABEL};
use aliquot_cluster::{Booking, Card, Mode, Stage, Tenant};
use aliquot_share::{Cores, Memory, Share, policy};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::cluster_view::ClusterView;
use crate::config::Config;
use crate::parse::pod::{ContainerExt, DEFAULT_SCHEDULER, INSTALLER, PodExt};
use crate::parse::{Annotation, PodRewriter, Rewrite, compat, exceeds, injected, keys, resource};
use crate::refusal::Refusal;

/// These are the only annotations of aliquot's that a user may change on a running pod.
const RESIZABLE: [&str; 2] = [keys::MEMORY, keys::CORES];

/// Decides whether `old` may become `new`, and returns the changes to make to `new` first.
pub fn update(old: &Pod, new: &Pod, config: &Config, cluster: ClusterView) -> Result<Vec<Rewrite>, Refusal> {
    let mut rewrites = repeat_spec_changes(old, new, config, cluster)?;
    let all_keys = old.annotations().keys().chain(new.annotations().keys()).map(String::as_str);
    let changed: Vec<_> = all_keys.filter(|key| old.annotation(key) != new.annotation(key)).collect();
    check_fixed_fields(old, new, &changed)?;

    let is_resized = changed.iter().any(|key| RESIZABLE.contains(key));
    let annotations = if is_resized { resize(old, new, cluster)? } else { BTreeMap::new() };
    // The API server may send the webhook's own result back, so a change that the resize makes is no forgery.
    let is_from_resize =
        |key: &str| annotations.get(key).is_some_and(|value| new.annotation(key) == Some(value));
    if let Some(key) = changed.iter().find(|key| injected::is_annotation(key) && !is_from_resize(key)) {
        return Err(Refusal::Forged(format!("the annotation {key}")));
    }
    rewrites.extend(annotations.into_iter().map(|(key, value)| Rewrite::SetAnnotation { key, value }));
    Ok(rewrites)
}

/// Returns the changes that admission made to the spec and that this update would undo.
///
/// Applying a pod's original manifest again brings back the resources and the scheduler that admission
/// replaced. Those fields are immutable, so the API server would refuse the update.
fn repeat_spec_changes(
    old: &Pod,
    new: &Pod,
    config: &Config,
    cluster: ClusterView,
) -> Result<Vec<Rewrite>, Refusal> {
    let Some(booking) = Booking::from_metadata(&old.metadata).filter(|_| old.spec != new.spec) else {
        return Ok(Vec::new());
    };
    let mut rewriter = PodRewriter::new(new.clone());
    compat::translate(&mut rewriter, config, cluster.namespace)?;
    let (translated, mut rewrites) = rewriter.finish();

    rewrites.retain(|rewrite| !matches!(rewrite, Rewrite::SetAnnotation { .. }));
    if translated.spec().scheduler_name != new.spec().scheduler_name {
        let admitted_with = old.spec().scheduler_name.as_deref().unwrap_or(DEFAULT_SCHEDULER);
        rewrites.push(Rewrite::SetScheduler(admitted_with.into()));
    }
    if resource::mode_for(old, config) == Mode::Dra {
        for (container, tenant) in translated.tenants(&booking) {
            if container.resource(&config.card_resource) == Some(&tenant.cards.to_string()) {
                let (container, name) = (container.name.clone(), config.card_resource.clone());
                rewrites.push(Rewrite::RemoveResource { container, name });
            }
        }
    }
    Ok(rewrites)
}

/// Refuses a change to the template label, the installer's image, or an annotation that is not resizable.
fn check_fixed_fields(old: &Pod, new: &Pod, changed_annotations: &[&str]) -> Result<(), Refusal> {
    if old.labels().get(TEMPLATE_LABEL) != new.labels().get(TEMPLATE_LABEL) {
        return Err(Refusal::Forged(format!("the label {TEMPLATE_LABEL}")));
    }
    let [old_image, new_image] = [old, new].map(|pod| pod.installer().map(|installer| &installer.image));
    if old_image != new_image && injected::describe_first(old).is_some() {
        return Err(Refusal::Forged(format!("the image of {INSTALLER}")));
    }
    let is_set_for_aliquot =
        |key: &&str| key.to_lowercase().starts_with(keys::DOMAIN) && new.annotation(key).is_some();
    if changed_annotations.iter().any(is_set_for_aliquot) {
        keys::check(new)?;
    }
    match changed_annotations.iter().find(|key| keys::ANNOTATIONS.contains(key) && !RESIZABLE.contains(key)) {
        Some(key) => Err(Refusal::Immutable(format!("the annotation {key}"))),
        None => Ok(()),
    }
}

/// Returns the annotations that hold the booking and each tenant's new policy. An amount that the user's
/// annotations leave out goes back to what the tenant was admitted with.
fn resize(old: &Pod, new: &Pod, cluster: ClusterView) -> Result<BTreeMap<String, String>, Refusal> {
    let memory = Annotation::<Memory>::read(new, keys::MEMORY)?;
    let cores = Annotation::<Cores>::read(new, keys::CORES)?;
    let booking = Booking::from_metadata(&old.metadata).unwrap_or_else(|| booking_from_policies(old));

    let is_tenant = |name: &str| booking.tenants.iter().any(|tenant| tenant.container == name);
    let is_new_tenant = |name: &&str| !is_tenant(name) && (memory.names(name) || cores.names(name));
    if let Some(name) = new.user_container_names().find(is_new_tenant) {
        return Err(Refusal::Immutable(format!("whether container {name:?} has a share")));
    }
    if booking.tenants.is_empty() {
        if memory.is_for_all() || cores.is_for_all() {
            return Err(Refusal::Immutable("whether a pod has a share".into()));
        }
        return Ok(BTreeMap::new());
    }

    let nodes = cluster.nodes.iter().filter(|node| node.is_selected_by(old));
    let cards: Vec<_> = nodes.flat_map(|node| &node.cards).collect();
    let record = old.annotation(BOOKING).map_or_else(|| injected::encode_booking(&booking), str::to_owned);
    let mut annotations = BTreeMap::from([(BOOKING.to_owned(), record)]);
    for tenant in &booking.tenants {
        let share = Share {
            memory: memory.value_for(&tenant.container).or(tenant.share.memory),
            cores: cores.value_for(&tenant.container).or(tenant.share.cores),
            ..tenant.share
        };
        check_within_booking(tenant, share, &cards)?;
        annotations.insert(injected::policy_key(&tenant.container), policy::encode(share));
    }
    Ok(annotations)
}

/// Refuses a share that could be larger, on any of these cards, than the one that the tenant was admitted
/// with.
fn check_within_booking(tenant: &Tenant, share: Share, cards: &[&Card]) -> Result<(), Refusal> {
    let over_booking =
        |admitted, asked| Refusal::OverBooking { container: tenant.container.clone(), admitted, asked };
    if let (Some(asked), Some(admitted)) = (share.cores, tenant.share.cores)
        && asked > admitted
    {
        return Err(over_booking(format!("{admitted} of a card's time"), asked.to_string()));
    }
    if let (Some(asked), Some(admitted)) = (share.memory, tenant.share.memory)
        && exceeds(asked, admitted, cards) != Some(false)
    {
        return Err(over_booking(format!("{admitted} of memory"), asked.to_string()));
    }
    Ok(())
}

/// Reconstructs the booking of a pod that an older webhook admitted without recording one. That webhook
/// allowed no resize, so the pod's policies are still the ones that it was admitted with.
fn booking_from_policies(pod: &Pod) -> Booking {
    let tenant = |(container, text): (&str, &str)| {
        let share = policy::decode(text.as_bytes()).ok()?;
        Some(Tenant::new(container, Stage::Lasting, share, 1))
    };
    Booking::new(injected::policies(pod).filter_map(tenant).collect(), false)
}
