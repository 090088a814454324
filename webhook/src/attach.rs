//! Attach mode: something else hands out the card, and the pod gets the library, a policy and a ledger.
//!
//! Attaching twice changes nothing. Values that the API server would fill in are written out, so
//! that its copy still equals what is wanted.

use aliquot_cluster::Tenant;
use aliquot_cluster::names::{self, LEDGER_VOLUME_PREFIX};
use aliquot_share::Bytes;
use aliquot_share::locations::*;
use serde_json::{Value, json};

use crate::marks::{self, INSTALLER_IMAGE};
use crate::pod::{self, INSTALLER, items, list_at, map_at, name_of};
use crate::refusal::Refusal;
use crate::request::resource;
use crate::rules::Rules;

const LIBRARY_VOLUME: &str = "aliquot-library";
const POLICY_VOLUME_PREFIX: &str = "aliquot-policy-";
/// The image's own user.
const NOBODY: u32 = 65532;

pub fn attach(pod: &mut Value, tenants: &[Tenant], rules: &Rules) -> Result<(), Refusal> {
    // In a pod that has been here before, whatever has one of aliquot's names is aliquot's.
    if !was_attached(pod) {
        let volume = items(&pod["spec"]["volumes"]).iter().find(|volume| is_ours(volume));
        let mut containers = pod::CONTAINER_LISTS.into_iter().flat_map(|list| items(&pod["spec"][list]));
        if let Some(taken) = volume.or_else(|| containers.find(|container| name_of(container) == INSTALLER)) {
            return Err(Refusal::NameTaken(name_of(taken).to_owned()));
        }
    }
    if items(&pod["spec"]["containers"]).iter().any(|container| name_of(container) == INSTALLER) {
        return Err(Refusal::NameTaken(INSTALLER.into()));
    }

    let is_same_image = map_at(pod, &["metadata", "annotations"])
        .insert(INSTALLER_IMAGE.into(), rules.image.as_str().into())
        .is_some_and(|before| before == rules.image);

    let mut installer = installer(pod, &tenants[0], rules);
    let init_containers = list_at(&mut pod["spec"], "initContainers");
    let present = init_containers.extract_if(.., |container| name_of(container) == INSTALLER).last();
    // Other admission steps may have added to it or sent its image to a mirror, and may not run again.
    // But so may the pod's author.
    let present = present.filter(|_| !rules.strict);
    if let Some(image) = present.as_ref().and_then(|present| present.get("image")).filter(|_| is_same_image) {
        installer["image"] = image.clone();
    }
    init_containers.insert(0, present.filter(|present| includes(present, &installer)).unwrap_or(installer));

    for container in pod::containers_mut(pod) {
        match tenants.iter().find(|tenant| tenant.container == name_of(container)) {
            Some(tenant) => equip(container, tenant, rules),
            None => pod::remove_items(container, "volumeMounts", is_ours),
        }
    }

    let library = json!({ "name": LIBRARY_VOLUME, "emptyDir": { "medium": "Memory", "sizeLimit": "16Mi" } });
    set_ours(
        list_at(&mut pod["spec"], "volumes"),
        [library].into_iter().chain(tenants.iter().flat_map(volumes)).collect(),
    );
    Ok(())
}

/// Undoes `attach`, for a copy of a pod from before the cluster changed its mode.
pub fn detach(pod: &mut Value) {
    if was_attached(pod) {
        map_at(pod, &["metadata", "annotations"]).remove(INSTALLER_IMAGE);
        pod::remove_items(&mut pod["spec"], "initContainers", |container| name_of(container) == INSTALLER);
        pod::remove_items(&mut pod["spec"], "volumes", is_ours);
        pod::containers_mut(pod).for_each(|container| pod::remove_items(container, "volumeMounts", is_ours));
    }
}

/// `kubectl debug` copies a pod without its annotations.
fn was_attached(pod: &Value) -> bool {
    let has = |list: &str, name| items(&pod["spec"][list]).iter().any(|item| name_of(item) == name);
    pod["metadata"]["annotations"].get(INSTALLER_IMAGE).is_some()
        || (has("initContainers", INSTALLER) && has("volumes", LIBRARY_VOLUME))
}

fn installer(pod: &Value, first: &Tenant, rules: &Rules) -> Value {
    // With the figures of a container that is there already, the pod keeps its QoS class and its
    // total, and passes whatever quota or limit range that container passes.
    let model =
        pod::containers(pod).find(|container| name_of(container) == first.container).unwrap_or(&Value::Null);
    let mut resources = json!({});
    for part in ["requests", "limits"] {
        for name in ["cpu", "memory", "ephemeral-storage"] {
            if let Some(amount) = model["resources"][part].get(name) {
                resources[part][name] = amount.clone();
            }
        }
    }

    let mut security = json!({
        "runAsNonRoot": true,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": { "drop": ["ALL"] },
        "seccompProfile": { "type": "RuntimeDefault" },
    });
    // Otherwise the user is left open, because some clusters assign their own.
    if pod["spec"]["securityContext"]["runAsUser"] == 0 {
        security["runAsUser"] = NOBODY.into();
    }

    json!({
        "name": INSTALLER,
        "image": rules.image,
        "command": ["aliquot", "install", LIBRARY_DIR],
        "volumeMounts": [{ "name": LIBRARY_VOLUME, "mountPath": LIBRARY_DIR }],
        "resources": resources,
        "securityContext": security,
    })
}

fn equip(container: &mut Value, tenant: &Tenant, rules: &Rules) {
    let mounts = vec![
        json!({ "name": LIBRARY_VOLUME, "mountPath": LIBRARY_DIR, "readOnly": true }),
        json!({ "name": LIBRARY_VOLUME, "mountPath": PRELOAD_LIST, "subPath": PRELOAD_FILE, "readOnly": true }),
        json!({ "name": names::volume(POLICY_VOLUME_PREFIX, &tenant.container), "mountPath": POLICY_DIR, "readOnly": true }),
        json!({ "name": names::volume(LEDGER_VOLUME_PREFIX, &tenant.container), "mountPath": LEDGER_DIR }),
    ];
    set_ours(list_at(container, "volumeMounts"), mounts);
    if resource::card_key(container, &rules.card_resource).is_none() {
        pod::set_resource(container, &rules.card_resource, tenant.cards);
    }
}

fn volumes(tenant: &Tenant) -> [Value; 2] {
    let field = json!({ "apiVersion": "v1", "fieldPath": format!("metadata.annotations['{}']", marks::policy_key(&tenant.container)) });
    [
        json!({
            "name": names::volume(POLICY_VOLUME_PREFIX, &tenant.container),
            "downwardAPI": { "defaultMode": 0o444, "items": [{ "path": POLICY_FILE, "fieldRef": field }] },
        }),
        json!({
            "name": names::volume(LEDGER_VOLUME_PREFIX, &tenant.container),
            "emptyDir": { "medium": "Memory", "sizeLimit": Bytes(LEDGER_DIR_BYTES).to_string() },
        }),
    ]
}

/// Whether a volume or a mount is one of aliquot's.
pub fn is_ours(item: &Value) -> bool {
    let name = name_of(item);
    name == LIBRARY_VOLUME || name.starts_with(POLICY_VOLUME_PREFIX) || name.starts_with(LEDGER_VOLUME_PREFIX)
}

/// Makes aliquot's items in a list exactly `wanted`. Those that are right already stay where they are.
fn set_ours(list: &mut Vec<Value>, mut wanted: Vec<Value>) {
    list.retain(|item| {
        !is_ours(item) || wanted.iter().position(|it| it == item).map(|at| wanted.remove(at)).is_some()
    });
    list.append(&mut wanted);
}

/// Whether `present` has all that `wanted` has. Lists may have more at their end.
fn includes(present: &Value, wanted: &Value) -> bool {
    match wanted {
        Value::Object(fields) => fields.iter().all(|(key, wanted)| includes(&present[key], wanted)),
        Value::Array(elements) => {
            elements.iter().enumerate().all(|(index, wanted)| includes(&present[index], wanted))
        }
        _ => present == wanted,
    }
}
