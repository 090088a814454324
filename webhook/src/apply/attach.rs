//! Edits a pod for attach mode. It adds the installer, and mounts the library, a policy and a ledger in each
//! tenant.
//!
//! The API server fills in defaults between two calls to the webhook. The volumes here spell those defaults
//! out, so that the second call finds exactly what it wants, and changes nothing.

use std::collections::HashMap;

use aliquot_cluster::names::{self, LEDGER_VOLUME_PREFIX};
use aliquot_cluster::{Booking, Tenant};
use aliquot_share::Bytes;
use aliquot_share::locations::{
    LEDGER_DIR, LEDGER_DIR_BYTES, LIBRARY_DIR, POLICY_DIR, POLICY_FILE, PRELOAD_FILE, PRELOAD_LIST,
};
use serde_json::{Value, json};

use super::json::{self, list_at, name_of};
use crate::parse::injected::{self, INSTALLER_IMAGE, LIBRARY_VOLUME, POLICY_VOLUME_PREFIX};
use crate::parse::pod::INSTALLER;
use crate::plan::{AttachPlan, Installer};

/// Gives the pod its installer and volumes, and gives each tenant its mounts and its cards.
pub fn apply(pod: &mut Value, booking: &Booking, plan: &AttachPlan) {
    json::annotations(pod).insert(INSTALLER_IMAGE.into(), plan.installer.image.as_str().into());
    put_installer_first(list_at(pod, &["spec"], "initContainers"), &plan.installer);

    let mut tenants: HashMap<_, _> = booking.tenants.iter().map(|it| (it.container.as_str(), it)).collect();
    for container in json::user_containers(pod) {
        match tenants.remove(name_of(container)) {
            Some(tenant) => replace_injected(list_at(container, &[], "volumeMounts"), tenant_mounts(tenant)),
            None => json::remove_items(container, "/volumeMounts", injected::is_volume),
        }
    }
    let missing_cards = plan.missing_cards.iter().map(|(name, cards)| (name.as_str(), *cards));
    json::edit_containers(pod, missing_cards, |container, cards| {
        json::set_resource(container, &plan.card_resource, cards);
    });

    let library = json!({ "name": LIBRARY_VOLUME, "emptyDir": { "medium": "Memory", "sizeLimit": "16Mi" } });
    let volumes = std::iter::once(library).chain(booking.tenants.iter().flat_map(tenant_volumes));
    replace_injected(list_at(pod, &["spec"], "volumes"), volumes.collect());
}

/// Removes the installer, the volumes and the mounts that [`apply`] adds.
pub fn remove(pod: &mut Value) {
    json::annotations(pod).remove(INSTALLER_IMAGE);
    json::remove_items(pod, "/spec/initContainers", |name| name == INSTALLER);
    json::remove_items(pod, "/spec/volumes", injected::is_volume);
    for container in json::user_containers(pod) {
        json::remove_items(container, "/volumeMounts", injected::is_volume);
    }
}

/// Makes the installer the first init container, so that the library is there before any tenant starts.
fn put_installer_first(init_containers: &mut Vec<Value>, installer: &Installer) {
    let mut wanted = installer_container(installer);
    let present = init_containers.extract_if(.., |container| name_of(container) == INSTALLER).last();
    if installer.keeps_image
        && let Some(image) = present.as_ref().and_then(|present| present.get("image"))
    {
        wanted["image"] = image.clone();
    }
    let kept = present.filter(|present| installer.keeps_additions && includes(present, &wanted));
    init_containers.insert(0, kept.unwrap_or(wanted));
}

/// Returns the installer's container, which meets Kubernetes' `restricted` Pod Security Standard.
fn installer_container(installer: &Installer) -> Value {
    let mut container = json!({
        "name": INSTALLER,
        "image": installer.image,
        "command": ["aliquot", "install", LIBRARY_DIR],
        "volumeMounts": [{ "name": LIBRARY_VOLUME, "mountPath": LIBRARY_DIR }],
        "resources": installer.resources,
        "securityContext": {
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": { "drop": ["ALL"] },
            "seccompProfile": { "type": "RuntimeDefault" },
        },
    });
    if let Some(user) = installer.run_as_user {
        container["securityContext"]["runAsUser"] = user.into();
    }
    container
}

fn tenant_mounts(tenant: &Tenant) -> Vec<Value> {
    let policy = names::volume(POLICY_VOLUME_PREFIX, &tenant.container);
    let ledger = names::volume(LEDGER_VOLUME_PREFIX, &tenant.container);
    vec![
        json!({ "name": LIBRARY_VOLUME, "mountPath": LIBRARY_DIR, "readOnly": true }),
        json!({ "name": LIBRARY_VOLUME, "mountPath": PRELOAD_LIST, "subPath": PRELOAD_FILE, "readOnly": true }),
        json!({ "name": policy, "mountPath": POLICY_DIR, "readOnly": true }),
        json!({ "name": ledger, "mountPath": LEDGER_DIR }),
    ]
}

/// Returns a tenant's policy volume and its ledger volume. The kubelet keeps the policy file equal to the
/// pod's annotation, which is how a resize reaches the running container.
fn tenant_volumes(tenant: &Tenant) -> [Value; 2] {
    let annotation = format!("metadata.annotations['{}']", injected::policy_key(&tenant.container));
    let policy_file =
        json!({ "path": POLICY_FILE, "fieldRef": { "apiVersion": "v1", "fieldPath": annotation } });
    [
        json!({
            "name": names::volume(POLICY_VOLUME_PREFIX, &tenant.container),
            "downwardAPI": { "defaultMode": 0o444, "items": [policy_file] },
        }),
        json!({
            "name": names::volume(LEDGER_VOLUME_PREFIX, &tenant.container),
            "emptyDir": { "medium": "Memory", "sizeLimit": Bytes(LEDGER_DIR_BYTES).to_string() },
        }),
    ]
}

/// Replaces aliquot's volumes or mounts in a list with `wanted`. An item that is already right keeps its
/// place.
fn replace_injected(list: &mut Vec<Value>, mut wanted: Vec<Value>) {
    list.retain(|item| {
        !injected::is_volume(name_of(item))
            || wanted.extract_if(.., |candidate| candidate == item).next().is_some()
    });
    list.append(&mut wanted);
}

/// Returns whether `present` has every field of `wanted`. Its maps may have more keys, and its lists may have
/// more items at their end.
fn includes(present: &Value, wanted: &Value) -> bool {
    match wanted {
        Value::Object(fields) => fields.iter().all(|(key, wanted)| includes(&present[key], wanted)),
        Value::Array(items) => {
            items.iter().enumerate().all(|(index, wanted)| includes(&present[index], wanted))
        }
        _ => present == wanted,
    }
}
