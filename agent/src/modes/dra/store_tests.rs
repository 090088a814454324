//! Tests the path from an allocated claim to its files on disk, through `checkpoint`, `store` and `inject`.
//! A temporary folder stands for the node.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use aliquot_share::effective::{ProcessEnv, Qos, Sources};
use aliquot_share::policy::Policy;
use aliquot_share::{Bytes, Priority, Share, Uuid};
use anyhow::Result;
use clap::Parser;
use serde_json::{Value, json};

use super::checkpoint::{Checkpoint, PreparedDevice};
use super::store::Store;
use crate::files;
use crate::inject::toolkit::ToolkitSpec;
use crate::inventory::Inventory;
use crate::options::Options;

const UID: &str = "0c1a1b2c-uid";
const DRIVER_VERSION: &str = "1.2";

/// Returns a claim that gives the container `trainer` a quarter of card 1.
fn claim() -> Value {
    let share = json!({ "memory": "25%", "cores": "30%" });
    let tenant = json!({ "container": "trainer", "stage": "lasting", "share": share, "cards": 1 });
    let config = json!({ "driver": "aliquot.dev", "parameters": { "version": 1, "tenants": [tenant] } });
    let result = json!({
        "driver": "aliquot.dev", "request": "card-0/choice-2", "pool": "p",
        "device": Uuid(1).to_string().to_lowercase(),
        "consumedCapacity": { "memory": "4000Mi", "cores": "30", "seats": "1" },
    });
    json!({
        "metadata": { "uid": UID, "namespace": "team", "name": "c" },
        "status": {
            "reservedFor": [{ "uid": "pod" }],
            "allocation": { "devices": { "config": [{ "opaque": config }], "results": [result] } },
        },
    })
}

/// Returns the checkpoint of a claim that books this share, on a card whose cores are all booked for it.
fn checkpoint_with(share: Value) -> Checkpoint {
    let mut claim = claim();
    let devices = &mut claim["status"]["allocation"]["devices"];
    devices["config"][0]["opaque"]["parameters"]["tenants"][0]["share"] = share;
    devices["results"][0]["consumedCapacity"]["cores"] = "100".into();
    checkpoint_of(claim).unwrap()
}

fn checkpoint_of(claim: Value) -> Result<Checkpoint> {
    Checkpoint::from_claim(&serde_json::from_value(claim).unwrap(), &Inventory::example(DRIVER_VERSION), "v1")
}

/// Stands for a node's file system.
struct Host(tempfile::TempDir);

impl Host {
    fn new() -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        fs::create_dir(host.path("etc")).unwrap();
        host
    }

    /// Returns a host on which the driver is installed and the claim is prepared, with the claim's devices.
    fn with_prepared_claim() -> (Self, Vec<PreparedDevice>) {
        let host = Self::new();
        host.install_driver(DRIVER_VERSION);
        let devices = host.prepare();
        (host, devices)
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    /// Writes a spec like an older toolkit's. It names devices by index, in another order than their files.
    fn install_driver(&self, version: &str) {
        let spec = format!(
            r#"---
cdiVersion: 0.4.0
kind: nvidia.com/gpu
devices:
- name: "0"
  containerEdits:
    deviceNodes:
    - path: /dev/nvidia1
- name: "1"
  containerEdits:
    deviceNodes:
    - path: /dev/nvidia0
containerEdits:
  env: [NVIDIA_VISIBLE_DEVICES=all]
  hooks: [{{hookName: createContainer, path: /usr/bin/nvidia-cdi-hook}}]
  mounts: [{{hostPath: /lib/libcuda.so.{version}, containerPath: /lib/libcuda.so.{version}}}]
"#
        );
        fs::write(self.path("etc/nvidia.yaml"), spec).unwrap();
    }

    fn find_toolkit(&self, driver_version: &str) -> Result<ToolkitSpec> {
        ToolkitSpec::find(&[&self.path("etc")], &Inventory::example(driver_version))
    }

    /// Opens the store as a new agent would, while this version of the driver is running.
    fn start_agent(&self, driver_version: &str) -> Result<Store> {
        let dirs = ["state", "run", "cdi"].map(|name| format!("--{name}-dir={}", self.path(name).display()));
        let options = Options::parse_from(["agent".into(), "--node=n".into()].into_iter().chain(dirs));
        let mut store = Store::open(&options)?;
        store.set_toolkit(self.find_toolkit(driver_version))?;
        Ok(store)
    }

    /// Starts a new agent, and has it prepare the claim.
    fn prepare(&self) -> Vec<PreparedDevice> {
        self.start_agent(DRIVER_VERSION).unwrap().prepare(checkpoint_of(claim()).unwrap(), None).unwrap()
    }

    fn policy(&self) -> Policy {
        Policy::read(&self.path(&format!("state/claims/{UID}/trainer/policy.json"))).unwrap()
    }

    /// Returns what a shim in the container would make of the files that its spec mounts.
    fn sources(&self) -> Sources {
        let spec = fs::read(self.path(&format!("cdi/aliquot.dev-{UID}.json"))).unwrap();
        let spec: Value = serde_json::from_slice(&spec).unwrap();
        let process = tempfile::tempdir().unwrap();
        for mount in spec["devices"][0]["containerEdits"]["mounts"].as_array().unwrap() {
            let link = process.path().join(format!("root{}", mount["containerPath"].as_str().unwrap()));
            fs::create_dir_all(link.parent().unwrap()).unwrap();
            std::os::unix::fs::symlink(mount["hostPath"].as_str().unwrap(), link).unwrap();
        }
        ProcessEnv::new(Vec::new(), Some(process.path().to_owned())).sources().unwrap()
    }

    /// Has a new agent prepare this checkpoint for a pod whose policy annotation holds the `current` share.
    fn prepare_with(&self, checkpoint: Checkpoint, current: Value) {
        self.install_driver(DRIVER_VERSION);
        let shares = [("trainer".into(), serde_json::from_value(current).unwrap())].into();
        self.start_agent(DRIVER_VERSION).unwrap().prepare(checkpoint, Some(&shares)).unwrap();
    }

    /// Returns every path in the three folders that hold claims' files, with each file's contents.
    fn contents(&self) -> BTreeMap<PathBuf, String> {
        let mut contents = BTreeMap::new();
        let mut pending = ["state/claims", "run/ledgers", "cdi"].map(|dir| self.path(dir)).to_vec();
        while let Some(path) = pending.pop() {
            pending.extend(files::names_in(&path).iter().map(|name| path.join(name)));
            contents.insert(path.clone(), fs::read_to_string(path).unwrap_or_default());
        }
        contents
    }
}

#[test]
fn a_claims_spec_provides_the_card_the_driver_the_shim_and_the_policy() {
    let (host, devices) = Host::with_prepared_claim();
    let spec = fs::read(host.path(&format!("cdi/aliquot.dev-{UID}.json"))).unwrap();
    let spec: Value = serde_json::from_slice(&spec).unwrap();
    let edits = &spec["devices"][0]["containerEdits"];
    let mounted: Vec<_> =
        edits["mounts"].as_array().unwrap().iter().map(|mount| &mount["containerPath"]).collect();

    assert_eq!(devices[0].request, "card-0");
    assert_eq!(devices[0].cdi_device.as_deref(), Some("aliquot.dev/share=0c1a1b2c-uid-trainer"));
    assert_eq!(spec["cdiVersion"], "0.5.0");
    assert_eq!(edits["env"], json!(["NVIDIA_VISIBLE_DEVICES=void", "ALIQUOT_OWN_CARDS_ONLY=1"]));
    assert_eq!(edits["deviceNodes"], json!([{ "path": "/dev/nvidia1" }]));
    assert_eq!(edits["hooks"][0]["hookName"], "createContainer");
    assert_eq!(
        mounted,
        [
            "/lib/libcuda.so.1.2",
            "/usr/local/aliquot",
            "/etc/ld.so.preload",
            "/etc/aliquot",
            "/dev/aliquot",
            "/dev/aliquot-board"
        ]
    );
    assert_eq!(host.policy().cards, Some([(Uuid(1), Bytes::from_mib(4000))].into()));
}

#[test]
fn the_gpu_operators_spec_is_narrowed_to_one_card_and_is_used_only_if_there_is_no_other() {
    let host = Host::new();
    let device_files = |names: &[&str]| -> Value {
        names.iter().map(|name| json!({ "path": format!("/dev/{name}") })).collect()
    };
    let all = device_files(&[
        "nvidia0",
        "nvidia1",
        "nvidia10",
        "nvidiactl",
        "nvidia-uvm",
        "nvidia-caps/nvidia-cap1",
    ]);
    let device = json!({ "name": "all", "containerEdits": { "deviceNodes": all } });
    let spec = json!({ "kind": "management.nvidia.com/gpu", "devices": [device] });
    fs::write(host.path("etc/management.nvidia.com-gpu.yaml"), spec.to_string()).unwrap();
    let files_of_card_1 =
        || host.find_toolkit(DRIVER_VERSION).unwrap().edits_for([Uuid(1)]).unwrap()[1]["deviceNodes"].clone();

    assert_eq!(files_of_card_1(), device_files(&["nvidiactl", "nvidia-uvm", "nvidia1"]));
    host.install_driver(DRIVER_VERSION);
    assert_eq!(files_of_card_1(), device_files(&["nvidia1"]));
}

#[test]
fn a_kill_at_any_step_of_preparing_or_unpreparing_is_repaired_by_the_next_call() {
    let (host, devices) = Host::with_prepared_claim();
    let complete = host.contents();
    let paths: Vec<_> = complete.keys().filter(|path| path.to_string_lossy().contains(UID)).collect();
    // Each bit of `missing` removes one path. A removed file is replaced by a half-written temporary file.
    for missing in 0..1_u32 << paths.len() {
        let simulate_kill = || {
            for (_, path) in paths.iter().enumerate().filter(|(bit, _)| missing >> bit & 1 == 1) {
                if path.is_file() {
                    fs::write(files::temporary_path(path), "{\"half").unwrap();
                }
                files::remove(path).unwrap();
            }
        };
        simulate_kill();
        assert_eq!(host.prepare(), devices, "{missing:b}");
        assert_eq!(host.contents(), complete, "{missing:b}");

        simulate_kill();
        host.start_agent(DRIVER_VERSION).unwrap().unprepare(UID).unwrap();
        assert_eq!(host.contents().len(), 3, "only the three top folders may remain after {missing:b}");
        host.prepare();
    }
}

#[test]
fn after_a_reboot_and_a_driver_upgrade_specs_are_restored_and_a_resize_is_kept() {
    let (host, _) = Host::with_prepared_claim();
    // The memory is less than was booked, and the cores are more.
    let resized = Share { memory: "1Gi".parse().ok(), cores: "90".parse().ok(), ..Share::default() };
    host.start_agent(DRIVER_VERSION).unwrap().resize("pod", &[("trainer".into(), resized)].into()).unwrap();
    let before = host.contents();
    for dir in ["run", "cdi"] {
        files::remove(&host.path(dir)).unwrap();
    }

    let outdated = host.start_agent("3.4").err().unwrap().to_string();
    host.install_driver("3.4");
    host.start_agent("3.4").unwrap();

    assert!(outdated.contains("it is for driver 1.2, and 3.4 is running"), "{outdated}");
    assert_eq!(format!("{:?}", host.contents()), format!("{before:?}").replace("so.1.2", "so.3.4"));
    assert_eq!(host.policy().share.cores, "30".parse().ok());
    assert_eq!(host.policy().cards.unwrap()[&Uuid(1)].mib(), 1024);
}

#[test]
fn every_tenant_has_the_board_and_only_booked_cores_are_a_floor() {
    // Each row has the booked cores, the cores after a resize, and then the floor and the ceiling.
    for (booked, resized, floor, ceiling) in [
        ("30", "30", "30", "30"),
        ("100", "100", "100", "100"),
        ("30", "10", "10", "10"),
        ("30", "", "30", "30"),
        ("", "", "", ""),
        ("", "20", "", "20"),
        ("", "100", "", "100"),
    ] {
        let share = |cores: &str| json!({ "memory": "1Gi", "cores": (!cores.is_empty()).then_some(cores) });
        let host = Host::new();
        host.prepare_with(checkpoint_with(share(booked)), share(resized));
        let sources = host.sources();
        assert_eq!(
            (sources.has_shared_board, sources.booked_cores(None), sources.tightest_cores(None)),
            (true, floor.parse().ok(), ceiling.parse().ok()),
            "booked {booked:?} and resized to {resized:?}"
        );
    }
}

#[test]
fn the_burst_follows_the_pod_and_the_priority_stays_as_booked() {
    for booked in [json!({ "memory": "1Gi", "cores": "30", "burst": true }), json!({ "memory": "1Gi" })] {
        let host = Host::new();
        for burst in [false, true, false] {
            let current = json!({ "cores": "30", "burst": burst, "priority": "high" });
            host.prepare_with(checkpoint_with(booked.clone()), current);
            assert_eq!(host.sources().qos(), Qos { burst, priority: Priority::Normal }, "{booked}");
        }
    }
}

#[test]
fn a_claim_of_an_earlier_agent_has_the_board_and_keeps_its_cores_where_its_shim_reads_them() {
    let mut earlier: Value = serde_json::from_str(include_str!("checkpoint-v1.json")).unwrap();
    earlier["booking"]["tenants"][0]["share"] = json!({ "memory": "25%" });
    let host = Host::new();
    host.prepare_with(Checkpoint::decode(earlier.to_string().as_bytes()).unwrap(), json!({ "cores": "20" }));
    assert!(host.sources().has_shared_board);
    assert_eq!(host.policy().share.cores, "20".parse().ok());
}

#[test]
fn a_claim_is_prepared_without_a_board_that_cannot_be_made_and_with_one_that_was_deleted() {
    let host = Host::new();
    host.install_driver(DRIVER_VERSION);
    fs::create_dir(host.path("run")).unwrap();
    fs::write(host.path("run/board"), "").unwrap();
    let mut store = host.start_agent(DRIVER_VERSION).unwrap();
    for has_board in [false, true, true] {
        store.prepare(checkpoint_of(claim()).unwrap(), None).unwrap();
        let spec = fs::read_to_string(host.path(&format!("cdi/aliquot.dev-{UID}.json"))).unwrap();
        assert_eq!([spec.contains("aliquot-board"), host.sources().has_shared_board], [has_board; 2]);
        files::remove(&host.path("run/board")).unwrap();
    }
}

#[test]
fn a_forged_claim_is_refused_with_the_reason() {
    let tenant = "/status/allocation/devices/config/0/opaque/parameters/tenants/0";
    for (path, value, reason) in [
        (format!("{tenant}/share/memory"), json!("8Gi"), "more than it has booked"),
        (format!("{tenant}/share/cores"), json!("31"), "more than it has booked"),
        (format!("{tenant}/cards"), json!(2), "need 2 cards, but it has been allocated 1"),
        (format!("{tenant}/container"), json!("../x"), "invalid container name"),
        ("/status/allocation/devices/config".into(), json!([]), "did not make this claim"),
        ("/status/reservedFor".into(), json!([{}, {}]), "exactly one pod"),
    ] {
        let mut claim = claim();
        *claim.pointer_mut(&path).unwrap() = value;
        let message = checkpoint_of(claim).unwrap_err().to_string();
        assert!(message.contains(reason), "{path}: {message}");
    }
}

#[test]
fn a_uid_that_leads_out_of_the_claims_folder_is_not_unprepared() {
    let (host, _) = Host::with_prepared_claim();
    assert!(host.start_agent(DRIVER_VERSION).unwrap().unprepare("..").is_err());
}

#[test]
fn a_version_1_checkpoint_is_still_read() {
    let sample = include_str!("checkpoint-v1.json");
    let checkpoint = checkpoint_of(claim()).unwrap();
    assert_eq!(Checkpoint::decode(sample.as_bytes()).unwrap(), checkpoint);
}

#[test]
fn a_checkpoint_from_a_newer_agent_is_left_alone() {
    let (host, _) = Host::with_prepared_claim();
    fs::write(host.path(&format!("state/claims/{UID}/checkpoint.json")), r#"{"version":2}"#).unwrap();
    let before = host.contents();
    assert_eq!(host.start_agent(DRIVER_VERSION).unwrap().library_versions(), None);
    assert_eq!(host.contents(), before);
}
