//! The CDI spec of one claim, with a device for each of its tenants.
//!
//! See <https://github.com/cncf-tags/container-device-interface/blob/main/SPEC.md>.

use std::path::{Path, PathBuf};

use aliquot_cluster::json::{entries, items, string};
use aliquot_share::locations::*;
use serde_json::{Value, json};

pub const FILE_PREFIX: &str = "aliquot.dev-";
const KIND: &str = "aliquot.dev/share";
/// The first version that lets a device's name start with a digit.
const OLDEST_VERSION: &str = "0.5.0";
/// Or NVIDIA's runtime would add every card that the image asks for.
const NO_OTHER_CARDS: &str = "NVIDIA_VISIBLE_DEVICES=void";

/// The host's folders that a tenant has mounted.
pub struct Folders {
    pub library: PathBuf,
    pub policy: PathBuf,
    pub ledger: PathBuf,
    pub board: Option<PathBuf>,
}

pub fn device_id(claim_uid: &str, container: &str) -> String {
    format!("{KIND}={claim_uid}-{container}")
}

/// `driver` are the toolkit's edits for the tenant's cards.
pub fn device(claim_uid: &str, container: &str, driver: Vec<&Value>, folders: &Folders) -> Value {
    let mount = |host: &Path, inside: &str, access: &[&str]| {
        let options = [&["bind", "nosuid", "nodev"], access].concat();
        json!({ "hostPath": host, "containerPath": inside, "options": options })
    };
    let mut mounts = vec![
        mount(&folders.library, LIBRARY_DIR, &["ro"]),
        mount(&folders.library.join(PRELOAD_FILE), PRELOAD_LIST, &["ro"]),
        mount(&folders.policy, POLICY_DIR, &["ro"]),
        mount(&folders.ledger, LEDGER_DIR, &["rw", "noexec"]),
    ];
    mounts.extend(folders.board.iter().map(|board| mount(board, BOARD_DIR, &["rw", "noexec"])));
    let ours = json!({ "mounts": mounts, "env": [NO_OTHER_CARDS] });

    // Fields that this build does not know are passed on.
    let mut edits = json!({});
    for (key, value) in driver.into_iter().chain([&ours]).flat_map(entries).filter(|(_, it)| !it.is_null()) {
        let is_kept =
            |item: &&Value| *item == NO_OTHER_CARDS || !string(item).starts_with("NVIDIA_VISIBLE_DEVICES=");
        let mut list = items(&edits[key]).to_vec();
        for item in items(value).iter().filter(is_kept) {
            if !list.contains(item) {
                list.push(item.clone());
            }
        }
        edits[key] = if value.is_array() { list.into() } else { value.clone() };
    }
    json!({ "name": format!("{claim_uid}-{container}"), "containerEdits": edits })
}

/// The version is the toolkit's, since the edits may use whatever that allows.
pub fn spec(toolkit_version: &str, devices: Vec<Value>) -> String {
    let numbers =
        |version: &&str| Vec::from_iter(version.split('.').map(|it| it.parse::<u32>().unwrap_or(0)));
    let version = std::cmp::max_by_key(OLDEST_VERSION, toolkit_version, numbers);
    format!("{:#}\n", json!({ "cdiVersion": version, "kind": KIND, "devices": devices }))
}
