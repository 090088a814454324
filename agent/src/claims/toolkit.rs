//! The NVIDIA container toolkit's CDI spec, which says what a container needs of the driver.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use aliquot_cluster::json::{items, string};
use aliquot_share::Uuid;
use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::cdi;
use crate::driver::{Condition, Found, Survey};
use crate::files;

/// As `nvidia-ctk` writes it, as NVIDIA's device plugin does, and as the GPU operator does. The best is first.
const KINDS: [&str; 3] = ["nvidia.com/gpu", "k8s.device-plugin.nvidia.com/gpu", OPERATORS_KIND];
/// Its only device has all the node's device files. Without the device plugin, the operator makes no other spec.
const OPERATORS_KIND: &str = "management.nvidia.com/gpu";
const CONTROL_FILES: [&str; 3] = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"];
const MAX_BYTES: u64 = 4 << 20;
const ADVICE: &str = "run `nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml` on the node";

#[derive(Debug, PartialEq)]
pub struct Toolkit {
    pub version: String,
    common: Value,
    cards: BTreeMap<Uuid, Value>,
}

impl Toolkit {
    /// The best spec that is for the driver that runs now, and has all its healthy cards.
    pub fn find(dirs: &[&PathBuf], survey: &Survey) -> Result<Self> {
        let Some(Ok(driver_version)) = &survey.driver else { bail!("the driver is not running") };
        let is_candidate = |name: &String| {
            !name.starts_with(cdi::FILE_PREFIX) && [".json", ".yaml"].iter().any(|end| name.ends_with(end))
        };
        let paths = dirs
            .iter()
            .flat_map(|dir| files::names_in(dir).into_iter().filter(is_candidate).map(|it| dir.join(it)));
        let (mut found, mut faults) = (Vec::new(), Vec::new());
        for path in paths {
            let ranked = |(rank, spec)| Ok((rank, Self::from_spec(&spec, driver_version, survey)?));
            match read(&path).and_then(|spec| spec.map(ranked).transpose()) {
                Ok(toolkit) => found.extend(toolkit),
                Err(error) => faults.push(format!(" ({}: {error:#})", path.display())),
            }
        }
        if let Some((_, toolkit)) = found.into_iter().min_by_key(|&(rank, _)| rank) {
            return Ok(toolkit);
        }
        bail!("there is no usable CDI spec for NVIDIA's cards in {dirs:?}{}; {ADVICE}", faults.concat())
    }

    fn from_spec(spec: &Value, driver_version: &str, survey: &Survey) -> Result<Self> {
        let common = &spec["containerEdits"];
        // The driver's own library has its full version in its name. CUDA's compatibility ones are not mounted.
        let paths = items(&common["mounts"]).iter().map(|mount| string(&mount["hostPath"]));
        let mut versions =
            paths.filter_map(|path| Some(path.rsplit_once("/libcuda.so.")?.1)).filter(|it| it.contains('.'));
        if let Some(other) = versions.clone().next().filter(|_| !versions.any(|it| it == driver_version)) {
            bail!("it is for driver {other}, and {driver_version} is running");
        }

        let mut cards = BTreeMap::new();
        for card in &survey.cards {
            let edits = if spec["kind"] == OPERATORS_KIND {
                own_files(card, &spec["devices"][0])
            } else {
                device_for(card, items(&spec["devices"])).map(|device| device["containerEdits"].clone())
            };
            match edits {
                Some(edits) => _ = cards.insert(card.uuid, edits),
                None if card.condition == Condition::Healthy => bail!("it has no device for {}", card.uuid),
                None => {}
            }
        }
        Ok(Self { version: string(&spec["cdiVersion"]).to_owned(), common: common.clone(), cards })
    }

    pub fn edits_for(&self, cards: impl Iterator<Item = Uuid>) -> Result<Vec<&Value>> {
        let of_card =
            |uuid| self.cards.get(&uuid).with_context(|| format!("the node no longer has the card {uuid}"));
        [Ok(&self.common)].into_iter().chain(cards.map(of_card)).collect()
    }
}

/// Older toolkits name devices only by index, which a failed card can shift, so the device file decides.
fn device_for<'a>(card: &Found, devices: &'a [Value]) -> Option<&'a Value> {
    let has_file = |device: &&Value| {
        let file = card.place.minor.map(|minor| format!("/dev/nvidia{minor}"));
        string(&device["name"]).parse::<u32>().is_ok()
            && items(&device["containerEdits"]["deviceNodes"])
                .iter()
                .any(|it| it["path"].as_str() == file.as_deref())
    };
    devices
        .iter()
        .find(|device| string(&device["name"]).parse() == Ok(card.uuid))
        .or_else(|| devices.iter().find(has_file))
}

/// The edits of a device that stands for all cards, with only the files that one card needs.
fn own_files(card: &Found, all: &Value) -> Option<Value> {
    let (own, files) =
        (format!("/dev/nvidia{}", card.place.minor?), items(&all["containerEdits"]["deviceNodes"]));
    let own = files.iter().find(|file| file["path"] == own)?;
    let control = files.iter().filter(|file| CONTROL_FILES.contains(&string(&file["path"])));
    Some(json!({ "deviceNodes": Vec::from_iter(control.chain([own])) }))
}

/// A spec and the rank of its kind, or nothing if the file is another vendor's.
fn read(path: &Path) -> Result<Option<(usize, Value)>> {
    if !path.is_file() || path.metadata()?.len() > MAX_BYTES {
        return Ok(None);
    }
    let text = String::from_utf8_lossy(&std::fs::read(path)?).into_owned();
    if !text.contains(KINDS[0]) {
        return Ok(None);
    }
    let spec: Value = match serde_json::from_str(&text) {
        Ok(spec) => spec,
        Err(_) => {
            serde_saphyr::from_str(&text).map_err(|error| anyhow::anyhow!("{:.200}", error.to_string()))?
        }
    };
    Ok(KINDS.iter().position(|kind| spec["kind"] == *kind).map(|rank| (rank, spec)))
}
