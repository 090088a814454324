//! `aliquot top` shows the tenants on each card: on a host, inside a tenant, and from the node agent's status file.

use std::fs;

use aliquot_share::status::{Status, TenantStatus};
use ld_preload_tests::*;

fn status_of(command: &mut std::process::Command) -> Status {
    serde_json::from_str(&stdout_of(command)).unwrap()
}

#[test]
fn top_shows_each_live_run_and_reads_the_same_status_from_a_file() {
    let machine = TestMachine::new("--models A10");
    let mut runs = ["--name web --memory 25% --cores 20", "--memory 1Gi", "--name gone --cores 5"]
        .map(|it| machine.run(it).with_context());
    let [web, batch, gone] = &mut runs;
    web.ok("spin-kernel 2000 1");
    batch.ok("fill 1073741824 1073741824");
    gone.send("bus-error");
    eventually("the crashed run is no longer shown", || {
        status_of(&mut machine.aliquot("top --json")).tenants.len() == 2
    });

    let status = status_of(&mut machine.aliquot("top --json"));
    let figures = |it: &TenantStatus| {
        (it.name.clone(), it.memory_limit.unwrap().mib(), it.memory_used.0, it.cores_limit, it.refused)
    };
    let expected = [
        (format!("probe-{}", batch.pid()), 1024, machine.process(batch).memory_bytes, None, 1),
        ("web".into(), 4096, machine.process(web).memory_bytes, Some(20.0), 0),
    ];
    assert_eq!(Vec::from_iter(status.tenants.iter().map(figures)), expected);
    assert_eq!((status.cards[0].allotted.mib(), status.cards[0].used.0), (5120, machine.card(0).used_bytes));

    let screen = stdout_of(&mut machine.aliquot("top --once"));
    let row = screen.lines().find(|line| line.starts_with(" web")).unwrap();
    assert!(
        screen.contains("Simulated A10") && row.contains("302 MiB / 4.0 GiB") && row.contains("% / 20%"),
        "{screen}"
    );

    let file = machine.scratch().join("status.json");
    let from_file = || machine.aliquot(&format!("top --json --status {}", file.display()));
    fs::write(&file, serde_json::to_vec(&status).unwrap()).unwrap();
    assert_eq!(status_of(&mut from_file()).tenants.len(), 2);
    for (text, cause) in
        [(r#"{"version":2}"#, "version 2"), ("", "not JSON"), (r#"{"version":1}"#, "missing field")]
    {
        fs::write(&file, text).unwrap();
        let (_, message) = failure_of(&mut from_file());
        assert!(message.contains(cause) && message.contains("status.json"), "{message}");
    }
}

#[test]
fn a_child_that_runs_without_the_shim_shows_as_not_enforced() {
    let machine = TestMachine::new("");
    let mut run = machine.aliquot("run --name unlimited --memory 1Gi -- env -u LD_PRELOAD");
    let mut probe = Probe::start(run.arg(probe_program(Route::DLSYM))).with_context();
    probe.allocate("linear", 2000 * MIB).unwrap();
    let tenant = status_of(&mut machine.aliquot("top --json")).tenants.remove(0);
    assert_eq!((tenant.is_enforced, tenant.memory_used.mib()), (false, 2300));
}

#[test]
fn inside_a_tenant_top_shows_that_tenant_alone() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 25% --cores 30");
    let _probes = (tenant.cuda(), machine.run("--name neighbour --memory 1Gi").with_context());
    let Status { tenants, .. } = status_of(tenant.command(release_binary("aliquot")).args(["top", "--json"]));
    let [own] = &tenants[..] else { panic!("{tenants:?}") };
    assert_eq!(
        (own.memory_limit.unwrap().mib(), own.memory_used.mib(), own.cores_limit),
        (4096, 300, Some(30.0))
    );
}

#[test]
#[ignore = "needs root, for namespaces"]
fn on_a_node_top_shows_the_agents_status_while_that_is_fresh() {
    let machine = TestMachine::new("");
    let mut status = status_of(&mut machine.aliquot("top --json"));
    status.cards[0].model = "from the agent".into();
    for (age_ms, model) in [(0, "from the agent"), (60_000, "Simulated GPU")] {
        status.unix_ms -= age_ms;
        let script = "mount -t tmpfs none /run; mkdir /run/aliquot
            echo \"$1\" >/run/aliquot/status.json; \"$0\" top --json";
        let mut node = machine.in_container(&machine.tenant(""), &[], "sh".as_ref());
        node.args(["-ec", script])
            .arg(release_binary("aliquot"))
            .arg(serde_json::to_string(&status).unwrap());
        assert_eq!(status_of(&mut node).cards[0].model, model);
    }
}

#[test]
fn a_card_with_unified_memory_is_shown_with_its_tenants_and_the_cause_of_the_missing_figures() {
    let machine =
        TestMachine::new("--models GB10 --unsupported nvmlDeviceGetMemoryInfo,nvmlDeviceGetMemoryInfo_v2");
    let _probe = machine.run("--name job --memory 1Gi").with_context();
    let screen = stdout_of(&mut machine.aliquot("top --once"));
    assert!(["GB10", "unified memory", "/ 1.0 GiB"].iter().all(|part| screen.contains(part)), "{screen}");
}
