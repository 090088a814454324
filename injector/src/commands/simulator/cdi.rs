//! A CDI spec for a simulated machine, shaped like the one that `nvidia-ctk cdi generate` writes for real cards.

use std::path::Path;

use aliquot_simulator::{CardIdentity, DEFAULT_DIR, DEVICES_DIR};
use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::SYSTEM_LIBRARY_DIRS;
use crate::host::embedded;
use crate::host::files;

/// Writes the spec to `spec`, and the files that stand for device nodes into the machine's folder.
pub fn write(spec: &Path, machine: &Path, cards: usize) -> Result<()> {
    let machine = std::path::absolute(machine)?;
    let dir = machine
        .to_str()
        .with_context(|| format!("a CDI spec cannot name {machine:?}, which is not UTF-8"))?;
    let dir = dir.trim_end_matches('/');
    for card in 0..cards {
        let uuid = CardIdentity(card).uuid_text() + "\n";
        files::put(&machine.join("devices"), card.to_string(), uuid.as_bytes())?;
    }
    let name =
        spec.file_name().with_context(|| format!("--cdi-spec needs a file, and {spec:?} is a folder"))?;
    let text = format!("{:#}\n", describe(dir, cards));
    files::put(std::path::absolute(spec)?.parent().unwrap_or(Path::new("/")), name, text.as_bytes())
}

fn describe(dir: &str, cards: usize) -> Value {
    let node = |card| mount(format!("{dir}/devices/{card}"), format!("{DEVICES_DIR}/{card}"), "ro");
    let device =
        |name: String, mounts: Vec<Value>| json!({ "name": name, "containerEdits": { "mounts": mounts } });
    let by_index = (0..cards).map(|card| device(card.to_string(), vec![node(card)]));
    let by_uuid = (0..cards).map(|card| device(CardIdentity(card).uuid_text(), vec![node(card)]));
    let all = device("all".into(), (0..cards).map(node).collect());

    let libraries = embedded::SIMULATED_DRIVER.iter().flat_map(|(library, _)| {
        SYSTEM_LIBRARY_DIRS.map(|to| mount(format!("{dir}/lib/{library}"), format!("{to}/{library}"), "ro"))
    });
    json!({
        "cdiVersion": "0.6.0",
        "kind": "nvidia.com/gpu",
        "devices": Vec::from_iter(by_index.chain(by_uuid).chain([all])),
        "containerEdits": {
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "mounts": Vec::from_iter(libraries.chain([mount(dir.into(), DEFAULT_DIR.into(), "rw")])),
        },
    })
}

fn mount(host: String, container: String, access: &str) -> Value {
    json!({ "hostPath": host, "containerPath": container, "options": [access, "nosuid", "nodev", "bind"] })
}
