//! Policy files: those that list cards, and those that are replaced while their tenant runs.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use aliquot_simulator::CardIdentity;
use ld_preload_tests::*;
use serde_json::{Value, json};

/// Writes a policy as the kubelet does. The file goes into a new folder, and a link is then switched to that folder.
fn publish(dir: &Path, mut policy: Value) {
    policy["version"] = 1.into();
    fs::create_dir_all(dir).unwrap();
    let folder = tempfile::tempdir_in(dir).unwrap().keep();
    fs::write(folder.join("policy.json"), policy.to_string()).unwrap();
    symlink(folder.file_name().unwrap(), dir.join("..data_tmp")).unwrap();
    fs::rename(dir.join("..data_tmp"), dir.join("..data")).unwrap();
    // This link exists already unless the policy is the first.
    let _ = symlink("..data/policy.json", dir.join("policy.json"));
}

/// Creates a tenant with this policy, which `publish` can resize.
fn tenant_with(machine: &TestMachine, policy: Value) -> Tenant {
    publish(machine.scratch(), policy);
    machine
        .tenant("--memory 1Gi")
        .with("ALIQUOT_POLICY", machine.scratch().join("policy.json").to_str().unwrap())
}

/// Replaces the policy, and checks that the probe sees its new cap in the promised time.
#[track_caller]
fn resize(machine: &TestMachine, probe: &mut Probe, policy: Value, total_mib: u64) {
    publish(machine.scratch(), policy);
    within(RESIZE_DEADLINE, probe.pid(), "the process has the new cap", || {
        probe.ok("total 0")[0] == total_mib * MIB
    });
}

#[test]
fn watching_a_policy_neither_reads_it_nor_keeps_a_process_alive() {
    let machine = TestMachine::new("");
    let mut probe = tenant_with(&machine, json!({ "memory": "2Gi" })).cuda();
    let bytes_read = || {
        let io = fs::read_to_string(format!("/proc/{}/io", probe.pid())).unwrap();
        io.lines().find(|line| line.starts_with("rchar:")).unwrap().to_owned()
    };
    let before = bytes_read();
    // The shim checks the policy twice in this time.
    sleep(Duration::from_millis(1200));
    assert_eq!(bytes_read(), before);

    probe.send("exit-main-thread");
    assert!(probe.wait().success(), "{}", probe.stderr());
}

#[test]
fn listed_cards_have_their_own_caps_and_the_rest_are_denied() {
    let machine = TestMachine::new("--cards 16Gi,16Gi,16Gi");
    let [first, second] = [0, 1].map(|card| CardIdentity(card).uuid_text());
    let tenant = tenant_with(&machine, json!({ "memory": "25%", "cards": { first: "1Gi", second: "8Gi" } }));
    let mut probe = tenant.cuda();
    for command in ["fill", "context 1", "fill", "place 1 2"] {
        probe.ok(command);
    }
    for command in
        ["context 2", "primary-context 2", "allocate-block 1", "allocate-pool 1", "allocate-green 1"]
    {
        assert_eq!(probe.status(command), NOT_PERMITTED, "{command}");
    }
    assert_eq!([0, 1, 2].map(|card| machine.card(card).peak_used_bytes / MIB), [1024, 4096, 0]);
    assert_eq!([0, 1, 2].map(|card| probe.ok(&format!("nvml-memory {card}"))[0] / MIB), [1024, 4096, 0]);
    assert!(probe.stderr().contains("device 2 is not among the cards"), "{}", probe.stderr());
}

#[test]
fn a_container_that_has_every_cards_device_file_finds_only_its_own_cards() {
    let machine = TestMachine::new("--cards 16Gi,16Gi,16Gi");
    let [second, third] = [1, 2].map(|card| CardIdentity(card).uuid_text());
    let tenant = tenant_with(&machine, json!({ "cards": { second: "1Gi", third: "2Gi" } }));
    let tenant = tenant.with("ALIQUOT_OWN_CARDS_ONLY", "1");
    for (tenant, count, used) in
        [(tenant.with("CUDA_VISIBLE_DEVICES", "1"), 1, [0, 0, 2048]), (tenant, 2, [0, 1024, 0])]
    {
        let mut probe = tenant.cuda();
        probe.ok("fill");
        assert_eq!(probe.ok("device-count")[0], count);
        assert_eq!([0, 1, 2].map(|card| machine.card(card).used_bytes / MIB), used);
    }
}

#[test]
fn a_process_that_could_start_no_thread_follows_its_policy_and_starts_them_later() {
    let machine = TestMachine::new("");
    let mut probe = tenant_with(&machine, json!({ "memory": "1Gi", "cores": "50" })).probe(Route::DLSYM);
    probe.ok("lack-threads 1");
    let mut probe = probe.with_context();
    probe.ok("timed 1000 2");
    resize(&machine, &mut probe, json!({ "memory": "2Gi", "cores": "50" }), 2048);
    assert!(
        probe.thread_count() == 1 && probe.stderr().contains("cannot start a thread"),
        "{}",
        probe.stderr()
    );

    probe.ok("lack-threads 0");
    eventually("both threads run", || probe.ok("timed 1000 2")[0] > 0 && probe.thread_count() == 3);
}

#[test]
fn a_cut_below_present_use_refuses_new_memory_and_stops_no_work() {
    let machine = TestMachine::new("");
    let tenant = tenant_with(&machine, json!({ "cores": "100" }));
    let (mut probe, mut reader) = (tenant.cuda(), tenant.probe(Route::DLSYM));
    let held = probe.allocate("linear", 1500 * MIB);
    probe.ok("timed 100 1");
    let graph = probe.ok("replay 0")[0];
    assert_eq!(reader.ok("nvml-memory")[0], 16384 * MIB);

    resize(&machine, &mut probe, json!({ "memory": "1Gi" }), 1024);

    assert_eq!((probe.allocate("linear", 2 * MIB), probe.ok("info")[1]), (None, 0));
    within(RESIZE_DEADLINE, reader.pid(), "NVML has the new cap", || {
        reader.ok("nvml-memory")[..2] == [1024 * MIB, 0]
    });
    probe.ok("timed 100 1");
    probe.ok(&format!("replay {graph}"));
    probe.free(held);
    for (memory, cap) in [("1Gi", 1024), ("10Gi", 10240)] {
        resize(&machine, &mut probe, json!({ "memory": memory }), cap);
        probe.ok("fill");
        assert_eq!(machine.process(&probe).memory_bytes, cap * MIB);
    }
}

#[test]
fn a_policy_that_is_invalid_or_deleted_keeps_the_last_limits() {
    let machine = TestMachine::new("");
    let mut probe = tenant_with(&machine, json!({ "memory": "1Gi" })).cuda();
    publish(machine.scratch(), json!({ "memory": "lots" }));
    eventually("the shim reports the invalid policy", || {
        probe.stderr().contains("the share stays as it was")
    });
    assert_eq!(probe.ok("total 0")[0], 1024 * MIB);

    resize(&machine, &mut probe, json!({ "memory": "2Gi" }), 2048);
    fs::remove_file(machine.scratch().join("policy.json")).unwrap();
    eventually("the shim reports the missing policy", || probe.stderr().contains("No such file"));
    probe.ok("fill");
    assert_eq!(machine.process(&probe).memory_bytes, 2048 * MIB);
}

#[test]
fn a_busy_process_follows_its_cores_from_no_limit_and_back() {
    let machine = TestMachine::new("");
    let mut probe = tenant_with(&machine, json!({ "memory": "1Gi" })).cuda();
    // The new limits must reach the launches on all four streams, whose budgets were granted under the old ones.
    probe.ok("spin-four-streams 4000 1");
    let card_time = CardTime::during(&machine, || sleep(Duration::from_secs(1)));
    card_time.assert_at_least("the process with no limit", &[probe.pid()], 80.0);

    // Each policy changes the cap too, which shows when the shim has read it.
    for (policy, cap_mib, share) in [
        (json!({ "memory": "2Gi", "cores": "20" }), 2048, 20.0),
        (json!({ "memory": "3Gi", "cores": "50" }), 3072, 50.0),
        (json!({ "memory": "4Gi" }), 4096, 95.0),
    ] {
        resize(&machine, &mut probe, policy, cap_mib);
        assert_shares(&machine, &[("the resized process", vec![probe.pid()], share)]);
    }
}

#[test]
fn a_busy_process_gains_and_loses_a_burst() {
    let machine = TestMachine::new("");
    let mut probe = tenant_with(&machine, json!({ "memory": "1Gi", "cores": "30" })).cuda();
    probe.ok("spin-kernel 1000 0");

    // Each policy changes the cap too, which shows when the shim has read it.
    for (burst, cap_gib, share) in [(true, 2, 98.0), (false, 3, 30.0)] {
        let policy = json!({ "memory": format!("{cap_gib}Gi"), "cores": "30", "burst": burst });
        resize(&machine, &mut probe, policy, cap_gib * 1024);
        assert_shares(&machine, &[("the process", vec![probe.pid()], share)]);
    }
}

#[test]
#[ignore = "needs root, for namespaces"]
fn a_container_that_mounts_the_board_publishes_its_activity_record_there() {
    let machine = TestMachine::new("");
    let (policy, board) = (machine.scratch().join("policy"), machine.scratch().join("card-wide"));
    publish(&policy, json!({ "cores": "30", "burst": true }));
    fs::create_dir(&board).unwrap();
    let tenant = machine.tenant("--memory 1Gi").with("ALIQUOT_POLICY", "").with("ALIQUOT_BOARD", "");
    let mounts = [(&policy, "/etc/aliquot"), (&board, "/dev/aliquot-board")];
    let mounts = mounts.map(|(host, inside)| [host.to_str().unwrap().to_owned(), inside.to_owned()]);

    let start = |mounts| {
        Probe::start(&mut machine.in_container(&tenant, mounts, &probe_program(Route::DLSYM))).with_context()
    };
    let (with, without) = (start(&mounts), start(&mounts[..1]));

    assert_eq!((fs::read_dir(board).unwrap().count(), with.stderr()), (1, String::new()));
    assert!(without.stderr().contains("burst and priority have no effect"));
}
