//! Writes a Container Device Interface (CDI) spec, with which a container runtime can give simulated cards to a
//! container. It has the shape of the spec that `nvidia-ctk cdi generate` writes for real cards.
//!
//! A simulated card has no device node, so a small file in the machine's folder stands for each.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use aliquot_simulator::{CardIdentity, DEFAULT_DIR, DEVICES_DIR};
use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::host::{files, simulation};

/// Holds the checked paths of a spec that has yet to be written.
pub struct Spec {
    dir: PathBuf,
    file_name: OsString,
    /// The machine's folder, as an absolute path with no slash at its end.
    machine: String,
}

impl Spec {
    /// Checks that `path` names a file, and that JSON can hold the path of the machine's folder.
    pub fn new(path: &Path, machine: &Path) -> Result<Self> {
        let file_name =
            path.file_name().with_context(|| format!("--cdi-spec needs a file, and {path:?} is a folder"))?;
        let machine = std::path::absolute(machine)?;
        let machine = machine
            .to_str()
            .with_context(|| format!("a CDI spec cannot name {machine:?}, which is not UTF-8"))?;
        Ok(Self {
            dir: std::path::absolute(path)?.parent().unwrap_or(Path::new("/")).to_owned(),
            file_name: file_name.to_owned(),
            machine: machine.trim_end_matches('/').to_owned(),
        })
    }

    /// Writes the spec for a machine with this many cards, and the files that stand for their device nodes.
    pub fn write(&self, cards: usize) -> Result<()> {
        let devices = PathBuf::from(format!("{}/devices", self.machine));
        for card in 0..cards {
            let uuid = CardIdentity(card).uuid_text() + "\n";
            files::write(&devices, card.to_string(), uuid.as_bytes())?;
        }
        files::write(&self.dir, &self.file_name, format!("{:#}\n", self.to_json(cards)).as_bytes())
    }

    fn to_json(&self, cards: usize) -> Value {
        let machine = &self.machine;
        let node = |card| mount(&format!("{machine}/devices/{card}"), &format!("{DEVICES_DIR}/{card}"), "ro");
        let device = |name: String, mounts: Vec<Value>| json!({ "name": name, "containerEdits": { "mounts": mounts } });
        let by_index = (0..cards).map(|card| device(card.to_string(), vec![node(card)]));
        let by_uuid = (0..cards).map(|card| device(CardIdentity(card).uuid_text(), vec![node(card)]));
        let all = device("all".into(), (0..cards).map(node).collect());

        let libraries = simulation::container_libraries()
            .map(|(library, target)| mount(&format!("{machine}/lib/{library}"), &target, "ro"));
        json!({
            "cdiVersion": "0.6.0",
            "kind": "nvidia.com/gpu",
            "devices": by_index.chain(by_uuid).chain([all]).collect::<Vec<_>>(),
            "containerEdits": {
                "env": ["NVIDIA_VISIBLE_DEVICES=void"],
                "mounts": libraries.chain([mount(machine, DEFAULT_DIR, "rw")]).collect::<Vec<_>>(),
            },
        })
    }
}

fn mount(host: &str, container: &str, access: &str) -> Value {
    json!({ "hostPath": host, "containerPath": container, "options": [access, "nosuid", "nodev", "bind"] })
}
