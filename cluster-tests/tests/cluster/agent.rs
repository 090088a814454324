//! The agent through kills, upgrades, reboots, failing cards and rivals.

use std::fs;
use std::process::Command;

use cluster_tests::*;
use ld_preload_tests::*;
use serde_json::{Value, json};

use crate::placement::slices;

const NODE: &str = "/api/v1/nodes/node-0";

fn total(cluster: &Cluster, name: &str) -> Value {
    cluster.plane.get(NODE)["status"]["allocatable"][format!("aliquot.dev/{name}")].take()
}

#[test]
#[ignore = "needs Docker, and the control plane and nvidia-smi from scripts/install-test-tools"]
fn a_running_pod_outlives_whatever_happens_to_the_agent() {
    let mut cluster = Cluster::sharing(&[("A", "16Gi")], json!({}));
    cluster.apply(pod("old", json!({ "memory": "1Gi" })));
    let old = cluster.run_pod("old");
    let mut survivor = Probe::start(&mut old.main().exec("", "probe")).with_context();
    let libraries = cluster.nodes[0].root.join("state/library");
    let library = fs::read_dir(&libraries).unwrap().next().unwrap().unwrap().path().join("libaliquot.so");
    let stamp = || fs::metadata(&library).unwrap().modified().unwrap();
    let first_written = stamp();

    // Killed while it prepares. The unit tests try every step.
    let names = Vec::from_iter((0..20).map(|index| format!("pod-{index}")));
    cluster.create("", list(names.iter().map(|name| pod(name, json!({ "memory": "500Mi" }))))).unwrap();
    let claims = Vec::from_iter(names.iter().map(|name| cluster.claim(name)));
    let (node, agent) = (&cluster.nodes[0], cluster.agents[0].running.main().pid());
    std::thread::scope(|scope| {
        let call = scope.spawn(|| node.plugin.as_ref().unwrap().prepare(&claims));
        while fs::read_dir(node.root.join("state/claims")).unwrap().count() < 3 && !call.is_finished() {}
        stdout_of(Command::new("sh").args(["-c", &format!("kill -KILL {agent}")]));
    });
    cluster.restart_agent(0, |_| {});
    assert!(cluster.nodes[0].plugin.as_ref().unwrap().prepare(&claims).unwrap().iter().all(Result::is_ok));
    assert_eq!(cluster.run_pod("pod-1").main().nvidia_smi("gpu=memory.total"), "500\n");

    // Another build, which differs in one message.
    let mut command = fs::read(release_binary("aliquot")).unwrap();
    let at = command.windows(22).position(|it| it == b"out of memory: refused").unwrap();
    command[at..at + 3].copy_from_slice(b"OUT");
    let upgrade = cluster.plane.dir().join("aliquot");
    fs::copy(release_binary("aliquot"), &upgrade).and_then(|_| fs::write(&upgrade, command)).unwrap();
    cluster.restart_agent(0, |pod| {
        pod["spec"]["volumes"]
            .as_array_mut()
            .unwrap()
            .push(json!({ "name": "new", "hostPath": { "path": upgrade } }));
        let mounts = pod["spec"]["containers"][0]["volumeMounts"].as_array_mut().unwrap();
        mounts.push(json!({ "name": "new", "mountPath": "/usr/bin/aliquot" }));
    });
    cluster.apply(pod("new", json!({ "memory": "1Gi" })));
    let new = cluster.run_pod("new");
    let mut newcomer = Probe::start(&mut new.main().exec("", "probe")).with_context();
    for (probe, message) in [(&mut survivor, "out of memory"), (&mut newcomer, "OUT of memory")] {
        probe.ok("fill");
        assert!(probe.stderr().contains(message), "{}", probe.stderr());
    }
    assert_eq!(old.main().nvidia_smi("gpu=memory.total,memory.used"), "1024, 1024\n");
    assert_eq!((stamp(), fs::read_dir(&libraries).unwrap().count()), (first_written, 2));

    // A reboot empties two folders. The kubelet takes the claim for prepared, and does not ask again.
    let spec = cluster.nodes[0]
        .root
        .join(format!("cdi/aliquot.dev-{}.json", text(&cluster.claim("old")["metadata"]["uid"])));
    let (before, root) = (fs::read_to_string(&spec).unwrap(), cluster.nodes[0].root.clone());
    drop((survivor, newcomer, old, new));
    cluster.restart_agent(0, |_| {
        ["cdi", "run"].iter().for_each(|dir| fs::remove_dir_all(root.join(dir)).unwrap())
    });
    assert_eq!(fs::read_to_string(&spec).unwrap(), before);
    assert_eq!(cluster.run_pod("old").main().nvidia_smi("gpu=memory.total,memory.used"), "1024, 0\n");
}

#[test]
#[ignore = "needs Docker, and the control plane from scripts/install-test-tools"]
fn only_cards_that_are_sound_and_nobody_elses_are_offered() {
    let cluster = Cluster::sharing(&[("A10", "24Gi"); 4], json!({ "compatibility": { "enabled": true } }));
    let offered = || Vec::from_iter(slices(&cluster).iter().map(|it| it["spec"]["devices"][0].clone()));
    let (first, machine) = (offered().remove(0), cluster.cards());
    let attribute =
        |name: &str| first["attributes"][name].as_object().unwrap().values().next().unwrap().clone();
    assert_eq!((attribute("model"), attribute("usableMiB")), (json!("Simulated A10"), json!(24448)));
    assert_eq!(attribute("uuid"), machine.card(attribute("index").as_u64().unwrap() as usize).uuid);
    assert!(text(&attribute("pciAddress")).starts_with("0000:1"));
    assert_eq!(
        (&first["capacity"]["memory"]["value"], &first["capacity"]["cores"]["value"]),
        (&json!("24448Mi"), &json!("100"))
    );

    // What a kubelet does when it registers again, and when it has lost the agent for a while.
    let zero = json!({ "aliquot.dev/memory-mib": "0", "aliquot.dev/cores": "0" });
    let set_status = |amounts: Value| {
        let change = json!({ "status": { "capacity": amounts, "allocatable": amounts } });
        cluster.plane.call("PATCH", &format!("{NODE}/status"), &change).unwrap();
    };
    set_status(zero);
    cluster.kubectl("delete resourceslices --all --wait=false").unwrap();
    let wait_for_cards = |count: usize| {
        wait_until("the slices", count, || offered().len());
        wait_until("the totals", (100 * count).to_string(), || total(&cluster, "cores"));
    };
    wait_for_cards(4);
    assert_eq!(total(&cluster, "memory-mib"), (4 * 24448).to_string());

    let is_unready = |reason: &str| {
        wait_for_text(reason, || cluster.agents[0].fetch("/readyz"));
        wait_for_text(reason, || cluster.events("node-0"));
        assert_eq!(offered().len(), 0);
    };
    set_status(json!({ "nvidia.com/gpu": "4" }));
    is_unready("a device plugin hands out the same cards as nvidia.com/gpu");
    set_status(json!({ "nvidia.com/gpu": "0" }));
    let device = json!({ "name": "gpu-0", "attributes": { "uuid": { "string": machine.card(0).uuid } } });
    let pool = json!({ "name": "node-0", "generation": 1, "resourceSliceCount": 1 });
    let spec = json!({ "driver": "gpu.nvidia.com", "nodeName": "node-0", "pool": pool, "devices": [device] });
    cluster.apply(json!({ "apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": { "name": "rival" }, "spec": spec }));
    is_unready("the DRA driver gpu.nvidia.com hands out the same cards");
    cluster.kubectl("delete resourceslice rival").unwrap();
    cluster.kubectl("label node node-0 nvidia.com/gpu.deploy.client=paused-for-driver-upgrade").unwrap();
    is_unready("the GPU operator is changing the driver");
    cluster.kubectl("label node node-0 nvidia.com/gpu.deploy.client=true --overwrite").unwrap();
    wait_for_cards(4);

    let simulator = |verb: &str, flags: &str| {
        stdout_of(
            machine.aliquot(&format!("simulator {verb}")).arg(machine.machine_dir()).args(flags.split(' ')),
        )
    };
    simulator("xid", "--card 3 --code 31");
    for (left, (verb, flags), reason) in [
        (3, ("set", "--card 0 --state mig"), "is in MIG mode, and is left alone"),
        (2, ("set", "--card 1 --state lost"), "is withdrawn"),
        (1, ("xid", "--card 2 --code 79"), "Xid 79"),
    ] {
        simulator(verb, flags);
        wait_for_cards(left);
        wait_for_text(reason, || cluster.events("node-0"));
    }
    simulator("set", "--card 1 --state healthy");
    wait_for_cards(2);
    cluster.kubectl(&format!("annotate node node-0 hami.io/device-cordon={}", machine.card(3).uuid)).unwrap();
    wait_for_cards(1);
    assert_eq!(offered()[0]["attributes"]["index"]["int"], 1);

    // The totals keep what is booked on a card that fails, so that its pods crowd no others out.
    cluster.apply(pod("stranded", json!({ "memory": "1Gi", "cores": "30" })));
    cluster.placed("stranded");
    simulator("set", "--card 1 --state lost");
    wait_until("the totals", "30", || total(&cluster, "cores"));
}

#[test]
#[ignore = "needs Docker, and the control plane from scripts/install-test-tools"]
fn a_cluster_that_cannot_share_devices_is_told_so() {
    let mut cluster = Cluster::without_chart(Kubernetes::Plain);
    cluster.install(json!({ "mode": "dra" }));
    wait_for_text("turn on the feature gate DRAConsumableCapacity", || cluster.agents[0].fetch("/readyz"));
    assert_eq!((slices(&cluster).len(), total(&cluster, "cores")), (0, Value::Null));
}
