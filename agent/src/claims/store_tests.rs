use aliquot_share::{Bytes, Uuid};
use clap::Parser;
use serde_json::{Value, json};

use super::*;
use crate::driver::{Condition, Found, Place, Survey};

const UID: &str = "0c1a1b2c-uid";

fn survey(driver: &str) -> Survey {
    let card = |minor: u32| Found {
        uuid: Uuid(minor.into()),
        model: "A".into(),
        place: Place { minor: Some(minor), ..Place::default() },
        total: Bytes::from_mib(16384),
        usable: Bytes::from_mib(16000),
        condition: Condition::Healthy,
        load: Default::default(),
    };
    Survey::new(Some(Ok(driver.into())), vec![card(0), card(1)])
}

/// A trainer with a quarter of the second card.
fn claim() -> Value {
    let tenant = json!({ "container": "trainer", "stage": "lasting", "share": { "memory": "25%", "cores": "30%" }, "cards": 1 });
    json!({
        "metadata": { "uid": UID, "namespace": "team", "name": "c" },
        "status": {
            "reservedFor": [{ "uid": "pod" }],
            "allocation": { "devices": {
                "config": [{ "opaque": { "driver": "aliquot.dev", "parameters": { "version": 1, "tenants": [tenant] } } }],
                "results": [{
                    "driver": "aliquot.dev", "request": "card-0/choice-2", "pool": "p", "device": Uuid(1).to_string().to_lowercase(),
                    "consumedCapacity": { "memory": "4000Mi", "cores": "30", "seats": "1" },
                }],
            }},
        },
    })
}

struct Host(tempfile::TempDir);

impl Host {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    /// Shaped like an older toolkit's spec, with devices by index and in another order than their files.
    fn install_driver(&self, version: &str) {
        let device = |index, minor| {
            format!(
                "- name: \"{index}\"\n  containerEdits:\n    deviceNodes:\n    - path: /dev/nvidia{minor}\n"
            )
        };
        let spec = format!(
            "---\ncdiVersion: 0.4.0\nkind: nvidia.com/gpu\ndevices:\n{}{}containerEdits:\n  env: [NVIDIA_VISIBLE_DEVICES=all]\n  \
             hooks: [{{hookName: createContainer, path: /usr/bin/nvidia-cdi-hook}}]\n  \
             mounts: [{{hostPath: /lib/libcuda.so.{version}, containerPath: /lib/libcuda.so.{version}}}]\n",
            device(0, 1),
            device(1, 0)
        );
        fs::create_dir_all(self.path("etc")).unwrap();
        fs::write(self.path("etc/nvidia.yaml"), spec).unwrap();
    }

    fn start_agent(&self, driver: &str) -> Result<Store> {
        let dirs = ["state", "run", "cdi"].map(|name| format!("--{name}-dir={}", self.path(name).display()));
        let mut store =
            Store::open(&Options::parse_from(["agent".into(), "--node=n".into()].into_iter().chain(dirs)))?;
        store.use_toolkit(Toolkit::find(&[&self.path("etc")], &survey(driver))).map(|()| store)
    }

    fn prepare(&self) -> Vec<Grant> {
        let checkpoint = Checkpoint::from_claim(&claim(), &survey("1.2"), "v1").unwrap();
        self.start_agent("1.2").unwrap().prepare(checkpoint, None).unwrap()
    }

    /// Every file and empty folder, with its contents.
    fn contents(&self) -> BTreeMap<PathBuf, String> {
        let (mut found, mut left) =
            (BTreeMap::new(), ["state/claims", "run/ledgers", "cdi"].map(|it| self.path(it)).to_vec());
        while let Some(path) = left.pop() {
            left.extend(files::names_in(&path).iter().map(|name| path.join(name)));
            found.insert(path.clone(), fs::read_to_string(path).unwrap_or_default());
        }
        found
    }
}

fn prepared() -> (Host, Vec<Grant>) {
    let host = Host::new();
    host.install_driver("1.2");
    let grants = host.prepare();
    (host, grants)
}

#[test]
fn a_spec_brings_the_card_the_driver_the_library_and_the_policy() {
    let (host, grants) = prepared();
    let spec: Value =
        serde_json::from_slice(&fs::read(host.path(&format!("cdi/aliquot.dev-{UID}.json"))).unwrap())
            .unwrap();
    let edits = &spec["devices"][0]["containerEdits"];
    let mounted = Vec::from_iter(
        edits["mounts"].as_array().unwrap().iter().map(|it| it["containerPath"].as_str().unwrap()),
    );

    assert_eq!(
        (&*grants[0].request, grants[0].cdi_device.as_deref()),
        ("card-0", Some("aliquot.dev/share=0c1a1b2c-uid-trainer"))
    );
    assert_eq!(
        (&spec["cdiVersion"], &edits["env"]),
        (&json!("0.5.0"), &json!(["NVIDIA_VISIBLE_DEVICES=void"]))
    );
    assert_eq!(
        (&edits["deviceNodes"], &edits["hooks"][0]["hookName"]),
        (&json!([{ "path": "/dev/nvidia1" }]), &json!("createContainer"))
    );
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
    let policy =
        aliquot_share::policy::Policy::read(&host.path(&format!("state/claims/{UID}/trainer/policy.json")))
            .unwrap();
    assert_eq!(policy.cards, Some([(Uuid(1), Bytes::from_mib(4000))].into()));
}

#[test]
fn the_gpu_operators_spec_for_all_cards_gives_one_card_and_is_the_last_resort() {
    let host = Host::new();
    let files = ["nvidia0", "nvidia1", "nvidia10", "nvidiactl", "nvidia-uvm", "nvidia-caps/nvidia-cap1"];
    let all = json!({ "deviceNodes": files.map(|name| json!({ "path": format!("/dev/{name}") })) });
    let spec =
        json!({ "kind": "management.nvidia.com/gpu", "devices": [{ "name": "all", "containerEdits": all }] });
    fs::create_dir(host.path("etc")).unwrap();
    fs::write(host.path("etc/management.nvidia.com-gpu.yaml"), spec.to_string()).unwrap();
    let files_of_card = || {
        let toolkit = Toolkit::find(&[&host.path("etc")], &survey("1.2")).unwrap();
        toolkit.edits_for([Uuid(1)].into_iter()).unwrap()[1]["deviceNodes"].clone()
    };

    assert_eq!(files_of_card(), json!([3, 4, 1].map(|index| &all["deviceNodes"][index])));
    host.install_driver("1.2");
    assert_eq!(files_of_card(), json!([{ "path": "/dev/nvidia1" }]));
}

#[test]
fn a_kill_at_any_step_of_preparing_or_unpreparing_is_mended_by_the_next_call() {
    let (host, grants) = prepared();
    let whole = host.contents();
    let parts = Vec::from_iter(whole.keys().filter(|path| path.to_string_lossy().contains(UID)));
    // A kill leaves some of these missing, and perhaps a draft in the place of a file.
    for missing in 0..1_u32 << parts.len() {
        let damage = || {
            for (_, path) in parts.iter().enumerate().filter(|(bit, _)| missing >> bit & 1 == 1) {
                if path.is_file() {
                    fs::write(path.with_extension("draft"), "{\"half").unwrap();
                }
                files::remove(path).unwrap();
            }
        };
        damage();
        assert_eq!((host.prepare(), host.contents()), (grants.clone(), whole.clone()), "{missing:b}");
        damage();
        host.start_agent("1.2").unwrap().unprepare(UID).unwrap();
        assert_eq!(host.contents().len(), 3, "{missing:b}");
        host.prepare();
    }
}

#[test]
fn after_a_reboot_and_a_driver_upgrade_specs_come_back_unasked_and_a_cut_stays() {
    let (host, _) = prepared();
    let cut = Share { memory: "1Gi".parse().ok(), cores: "90".parse().ok(), ..Share::default() };
    host.start_agent("1.2").unwrap().resize("pod", &[("trainer".into(), cut)].into()).unwrap();
    let before = host.contents();
    ["run", "cdi"].into_iter().for_each(|dir| files::remove(&host.path(dir)).unwrap());

    let stale = host.start_agent("3.4").err().unwrap().to_string();
    host.install_driver("3.4");
    host.start_agent("3.4").unwrap();

    assert!(stale.contains("it is for driver 1.2, and 3.4 is running"), "{stale}");
    assert_eq!(format!("{:?}", host.contents()), format!("{before:?}").replace("so.1.2", "so.3.4"));
    let policy =
        aliquot_share::policy::Policy::read(&host.path(&format!("state/claims/{UID}/trainer/policy.json")))
            .unwrap();
    assert_eq!((policy.share.cores, policy.cards.unwrap()[&Uuid(1)].mib()), ("30".parse().ok(), 1024));
}

#[test]
fn a_claim_gets_no_more_than_it_has_booked_and_no_other_path() {
    let tenant = "/status/allocation/devices/config/0/opaque/parameters/tenants/0";
    for (path, value, cause) in [
        (format!("{tenant}/share/memory"), json!("8Gi"), "more than it has booked"),
        (format!("{tenant}/share/cores"), json!("31"), "more than it has booked"),
        (format!("{tenant}/cards"), json!(2), "cards are not"),
        (format!("{tenant}/container"), json!("../x"), "no container could have"),
        ("/status/allocation/devices/config".into(), json!([]), "did not make this claim"),
        ("/status/reservedFor".into(), json!([{}, {}]), "exactly one pod"),
    ] {
        let mut claim = claim();
        *claim.pointer_mut(&path).unwrap() = value;
        let message = Checkpoint::from_claim(&claim, &survey("1.2"), "v1").unwrap_err().to_string();
        assert!(message.contains(cause), "{path}: {message}");
    }
    assert!(prepared().0.start_agent("1.2").unwrap().unprepare("..").is_err());
}

#[test]
fn a_version_1_checkpoint_is_read_and_a_later_one_is_left_alone() {
    let sample = include_str!("checkpoint-v1.json");
    assert_eq!(
        Checkpoint::decode(sample.as_bytes()).unwrap(),
        Checkpoint::from_claim(&claim(), &survey("1.2"), "v1").unwrap()
    );

    let (host, _) = prepared();
    fs::write(host.path(&format!("state/claims/{UID}/checkpoint.json")), r#"{"version":2}"#).unwrap();
    let before = host.contents();
    assert_eq!(host.start_agent("1.2").unwrap().libraries(), None);
    assert_eq!(host.contents(), before);
}
