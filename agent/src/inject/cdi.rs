//! Builds the CDI spec of one claim. The spec has one device for each tenant, and that device's *edits* add
//! the tenant's cards, the driver, the shim, the policy and the ledger to its container.
//!
//! The format is described at <https://github.com/cncf-tags/container-device-interface/blob/main/SPEC.md>.

use std::path::{Path, PathBuf};

use aliquot_share::locations::{
    BOARD_DIR, LEDGER_DIR, LIBRARY_DIR, OWN_CARDS_VARIABLE, POLICY_DIR, PRELOAD_FILE, PRELOAD_LIST,
};
use serde_json::{Value, json};

/// The file name of each of aliquot's specs starts with this.
pub const FILE_PREFIX: &str = "aliquot.dev-";
const KIND: &str = "aliquot.dev/share";
/// This is the first version of CDI that lets a device's name start with a digit, as a claim's UID may.
const MIN_VERSION: &str = "0.5.0";
/// Without this variable, NVIDIA's runtime would also add every card that the container's image asks for.
const NO_OTHER_CARDS: &str = "NVIDIA_VISIBLE_DEVICES=void";

/// Lists the host's folders that are mounted into one tenant's container.
pub struct TenantDirs {
    pub library: PathBuf,
    pub policy: PathBuf,
    pub ledger: PathBuf,
    pub board: Option<PathBuf>,
}

/// Returns the path of a claim's spec.
pub fn spec_path(cdi_dir: &Path, claim_uid: &str) -> PathBuf {
    cdi_dir.join(format!("{FILE_PREFIX}{claim_uid}.json"))
}

/// Returns the ID by which the kubelet asks the runtime for a tenant's device.
pub fn device_id(claim_uid: &str, container: &str) -> String {
    format!("{KIND}={}", device_name(claim_uid, container))
}

/// Returns a tenant's device. `driver_edits` are the toolkit's edits for the tenant's cards.
pub fn device(claim_uid: &str, container: &str, driver_edits: Vec<&Value>, dirs: &TenantDirs) -> Value {
    let mut edits = json!({});
    for addition in driver_edits {
        merge_edits(&mut edits, addition);
    }
    // A privileged container has every card's device file whatever the spec says, so the shim hides the other cards.
    // Setting CUDA_VISIBLE_DEVICES here would replace the pod's own value, in every container.
    let variables = json!([NO_OTHER_CARDS, format!("{OWN_CARDS_VARIABLE}=1")]);
    merge_edits(&mut edits, &json!({ "mounts": mounts(dirs), "env": variables }));
    json!({ "name": device_name(claim_uid, container), "containerEdits": edits })
}

/// Returns the text of a spec. It declares at least the CDI version of the toolkit's spec, because the edits
/// copied from there may use any feature of that version.
pub fn spec(toolkit_cdi_version: &str, devices: Vec<Value>) -> String {
    let numbers =
        |version: &&str| version.split('.').map(|part| part.parse().unwrap_or(0)).collect::<Vec<u32>>();
    let version = std::cmp::max_by_key(MIN_VERSION, toolkit_cdi_version, numbers);
    format!("{:#}\n", json!({ "cdiVersion": version, "kind": KIND, "devices": devices }))
}

/// Returns the elements of a list in a spec. Specs may omit a list, which then counts as empty.
pub(super) fn elements(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn device_name(claim_uid: &str, container: &str) -> String {
    format!("{claim_uid}-{container}")
}

fn mounts(dirs: &TenantDirs) -> Vec<Value> {
    let mount = |host_path: &Path, container_path: &str, access: &[&str]| {
        let options = [&["bind", "nosuid", "nodev"], access].concat();
        json!({ "hostPath": host_path, "containerPath": container_path, "options": options })
    };
    let mut mounts = vec![
        mount(&dirs.library, LIBRARY_DIR, &["ro"]),
        mount(&dirs.library.join(PRELOAD_FILE), PRELOAD_LIST, &["ro"]),
        mount(&dirs.policy, POLICY_DIR, &["ro"]),
        mount(&dirs.ledger, LEDGER_DIR, &["rw", "noexec"]),
    ];
    mounts.extend(dirs.board.iter().map(|board| mount(board, BOARD_DIR, &["rw", "noexec"])));
    mounts
}

/// Adds one set of edits to another. Lists are joined without duplicates, and any other value replaces the
/// earlier one. This works on every field alike, so fields from a newer version of CDI are passed on.
fn merge_edits(edits: &mut Value, addition: &Value) {
    for (key, value) in addition.as_object().into_iter().flatten() {
        match value {
            Value::Null => {}
            Value::Array(items) => {
                let mut merged = elements(&edits[key]).to_vec();
                for item in items {
                    if !merged.contains(item) && !exposes_other_cards(item) {
                        merged.push(item.clone());
                    }
                }
                edits[key] = merged.into();
            }
            other => edits[key] = other.clone(),
        }
    }
}

/// Returns whether an item is a variable that contradicts [`NO_OTHER_CARDS`].
fn exposes_other_cards(item: &Value) -> bool {
    item.as_str().is_some_and(|text| text.starts_with("NVIDIA_VISIBLE_DEVICES=") && text != NO_OTHER_CARDS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merged_edits_keep_unknown_fields_and_list_each_item_once() {
        let mut edits = json!({});
        let node = json!({ "path": "/dev/nvidiactl", "futureField": 1 });
        merge_edits(&mut edits, &json!({ "deviceNodes": [node], "futureEdit": { "a": 1 }, "hooks": null }));
        merge_edits(&mut edits, &json!({ "deviceNodes": [node, { "path": "/dev/nvidia0" }] }));
        assert_eq!(
            edits,
            json!({ "deviceNodes": [node, { "path": "/dev/nvidia0" }], "futureEdit": { "a": 1 } })
        );
    }
}
