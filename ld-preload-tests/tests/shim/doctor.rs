//! Tests that `aliquot doctor` names what keeps a limit from working, and that the limits it reports are the ones
//! that the shim enforces.

use std::fs;
use std::process::Command;

use ld_preload_tests::*;
use serde_json::Value;

/// A program with no cap can hold this much of a default simulated card.
const USABLE_MIB: u64 = 16384 - 128;

/// Checks that `doctor`'s output contains `words`, and that its exit status says whether a limit is in force.
#[track_caller]
fn assert_says(command: &mut Command, is_in_force: bool, words: &str) {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.code() == Some((!is_in_force).into()) && text.contains(words),
        "{}:\n{text}",
        output.status
    );
}

#[test]
fn doctor_says_whether_a_limit_is_in_force_and_names_the_cause_if_not() {
    let machine = TestMachine::new("");
    let (host, tenant) = (machine.tenant(""), machine.tenant("--memory 25% --cores 30"));
    for (tenant, is_in_force, words) in [
        (machine.tenant("--memory 25%"), true, "shows 1 card of 4.0 GiB"),
        (machine.tenant("--cores 100"), false, "No limit is in force"),
        (host.with("LD_LIBRARY_PATH", "").with("SIMULATED_GPU_DIR", ""), false, "No limit is in force"),
        (machine.tenant(""), false, "Simulated GPU of 16.0 GiB"),
        (host.with("CUDA_DEVICE_MEMORY_LIMIT", "1g"), false, "LD_PRELOAD does not name it"),
        (tenant.with("LD_PRELOAD", "/gone/libaliquot.so"), false, "/gone/libaliquot.so does not exist"),
        (
            tenant.with("ALIQUOT_POLICY", "/gone/policy.json"),
            false,
            "cannot read the policy /gone/policy.json",
        ),
        (tenant.with("ALIQUOT_LEDGER", "/gone/ledger"), false, "the folder of /gone/ledger"),
        (tenant.with("ALIQUOT_MEMORY", "512"), false, "has no unit"),
    ] {
        assert_says(tenant.command(release_binary("aliquot")).arg("doctor"), is_in_force, words);
    }
}

#[test]
fn doctor_examines_a_running_process() {
    let machine = TestMachine::new("");
    for (prefix, is_in_force, words) in [
        ("", true, "300 MiB held"),
        ("env CUDA_TASK_PRIORITY=1 ALIQUOT_CORES=20", true, "memory limit above, cores 20%, low priority"),
        ("env -u LD_PRELOAD", false, "is not loaded"),
        ("env -u ALIQUOT_POLICY", false, "started under job, but has lost ALIQUOT_POLICY"),
    ] {
        let mut run = machine.aliquot(&format!("run --name job --memory 1Gi -- {prefix}"));
        let probe = Probe::start(run.arg(probe_program(Route::DLSYM))).with_context();
        assert_says(&mut machine.aliquot(&format!("doctor --pid {}", probe.pid())), is_in_force, words);
    }
    for (prefix, words) in
        [("ALIQUOT_MEMORY=512", "has no unit"), ("-u ALIQUOT_LEDGER", "ALIQUOT_LEDGER is not set")]
    {
        let mut run = machine.aliquot(&format!("run --memory 1Gi -- env {prefix}"));
        let mut probe = Probe::start(run.arg(probe_program(Route::DLSYM)));
        assert_eq!(probe.status("init"), NOT_PERMITTED);
        assert_says(&mut machine.aliquot(&format!("doctor --pid {}", probe.pid())), false, words);
    }
    assert!(failure_of(&mut machine.aliquot("doctor --pid 4999999")).1.contains("there is no process"));
}

#[test]
fn doctor_finds_the_share_of_a_process_that_has_overwritten_its_environment_or_says_that_it_cannot() {
    let machine = TestMachine::new("");
    // Perl overwrites the environment that the kernel shows when a program sets its title.
    let script = r#"$0 = "worker " . "x" x 50000; $| = 1; print "0 0 0 0\n" while <STDIN>"#;
    let (mut in_a_run, mut unrecorded) =
        (machine.aliquot("run --memory 1Gi -- perl"), machine.tenant("--cores 5").command("perl"));
    for (perl, is_in_force, words) in
        [(&mut in_a_run, true, "memory 1Gi"), (&mut unrecorded, false, "its share cannot be read")]
    {
        let mut worker = Probe::start(perl.args(["-e", script]));
        worker.status("ready");
        assert_says(&mut machine.aliquot(&format!("doctor --pid {}", worker.pid())), is_in_force, words);
    }
}

/// Returns the text of the `limits` rows that `doctor` prints inside a tenant, and whether it finds a limit in force.
fn limits_by_doctor(tenant: &Tenant) -> (Vec<String>, bool) {
    let output = tenant.command(release_binary("aliquot")).arg("doctor").output().unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    let rows = report.lines().filter_map(|line| line.strip_prefix("ok")?.trim().strip_prefix("limits"));
    (rows.map(|text| text.trim().to_owned()).collect(), output.status.success())
}

/// Returns the limits that the shim applies to a program on one card, in `doctor`'s words. The cap is what the card
/// holds for a program that allocates until it is refused. The rest is what the limiter says in its own trace.
fn limits_by_shim(machine: &TestMachine, tenant: &Tenant, card: usize) -> String {
    let tenant = tenant.with("CUDA_VISIBLE_DEVICES", &card.to_string());
    let mut probe = tenant.cuda();
    probe.ok("fill");
    let held = machine.card(card).process(probe.pid()).unwrap().memory_bytes;
    drop(probe);
    let mut parts = vec![match held / MIB {
        USABLE_MIB => "no memory limit".into(),
        mib => format!("memory {:.1} GiB", mib as f64 / 1024.0),
    }];

    let trace = tempfile::NamedTempFile::new().unwrap();
    let mut load = tenant.command(release_binary("aliquot"));
    stdout_of(load.args(["load", "matmul", "--seconds", "0.05"]).env("ALIQUOT_TRACE", trace.path()));
    let trace = fs::read_to_string(trace).unwrap();
    let mut events = trace.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    // A process whose time is not limited has no limiter, and writes no events.
    let limits = events.find(|event| event["event"] == "limits").unwrap_or_default();
    parts.push(limits["cores"].as_f64().map_or("no cores limit".into(), |cores| format!("cores {cores}%")));
    parts.extend((limits["qos"]["burst"] == true).then(|| "burst".into()));
    let priority = limits["qos"]["priority"].as_str().filter(|&priority| priority != "normal");
    parts.extend(priority.map(|priority| format!("{priority} priority")));
    format!("card {card}: {}", parts.join(", "))
}

/// Checks that `doctor` and the shim both give the `expected` limits on each card, and checks `doctor`'s verdict.
#[track_caller]
fn assert_both_give(machine: &TestMachine, tenant: &Tenant, expected: &[&str], is_in_force: bool) {
    let expected: Vec<_> =
        expected.iter().enumerate().map(|(card, text)| format!("card {card}: {text}")).collect();
    let enforced: Vec<_> = (0..expected.len()).map(|card| limits_by_shim(machine, tenant, card)).collect();
    assert_eq!(enforced, expected, "the shim");
    assert_eq!(limits_by_doctor(tenant), (expected, is_in_force), "doctor");
}

/// Returns a tenant that has the shim and a board but no policy, as when the shim stands in for HAMi's library.
fn without_policy(machine: &TestMachine) -> Tenant {
    let cache = machine.scratch().join("cache");
    machine
        .tenant("")
        .with("LD_PRELOAD", machine.tenant("--cores 30").variable("LD_PRELOAD"))
        .with("CUDA_DEVICE_MEMORY_SHARED_CACHE", cache.to_str().unwrap())
}

#[test]
fn doctor_and_the_shim_agree_on_priority() {
    let machine = TestMachine::new("");
    let (hami, high) = (without_policy(&machine), machine.tenant("--priority high"));
    let priority = |tenant: &Tenant, value| tenant.with("CUDA_TASK_PRIORITY", value);
    for (tenant, expected, is_in_force) in [
        (priority(&hami, "1"), "no memory limit, no cores limit, low priority", true),
        (priority(&hami, "0"), "no memory limit, no cores limit, high priority", false),
        (priority(&high, "1"), "no memory limit, no cores limit, low priority", true),
        (priority(&machine.tenant("--cores 30"), "0"), "no memory limit, cores 30%", true),
        (priority(&hami, "1").with("ALIQUOT_BOARD", ""), "no memory limit, no cores limit", false),
    ] {
        assert_both_give(&machine, &tenant, &[expected], is_in_force);
    }
}

#[test]
fn doctor_and_the_shim_agree_on_burst() {
    let machine = TestMachine::new("");
    let (hami, bursting) =
        (without_policy(&machine).with("CUDA_DEVICE_SM_LIMIT", "40"), machine.tenant("--cores 30 --burst"));
    for (tenant, expected) in [
        (hami.with("GPU_CORE_UTILIZATION_POLICY", "default"), "no memory limit, cores 40%, burst"),
        (bursting.with("GPU_CORE_UTILIZATION_POLICY", "force"), "no memory limit, cores 30%"),
        (bursting.with("ALIQUOT_CORES", "50"), "no memory limit, cores 30%"),
        (bursting.with("ALIQUOT_BOARD", ""), "no memory limit, cores 30%"),
        (bursting, "no memory limit, cores 30%, burst"),
    ] {
        assert_both_give(&machine, &tenant, &[expected], true);
    }
}

#[test]
fn doctor_and_the_shim_agree_on_nested_runs_and_variables() {
    let machine = TestMachine::new("");
    let outer = machine.tenant("--memory 25% --cores 50 --burst");
    let inner = |flags: &str| {
        Tenant::of(outer.command(release_binary("aliquot")).args(format!("run {flags} --").split(' ')))
    };
    for (tenant, expected) in [
        (inner("--memory 6Gi --cores 20 --priority high"), "memory 4.0 GiB, cores 20%"),
        (inner("--memory 3Gi --priority low"), "memory 3.0 GiB, cores 50%, burst, low priority"),
        (inner("--memory 3Gi").with("ALIQUOT_MEMORY", "12.5%"), "memory 2.0 GiB, cores 50%, burst"),
    ] {
        assert_both_give(&machine, &tenant, &[expected], true);
    }
}

#[test]
fn doctor_and_the_shim_agree_on_hamis_limits_for_single_cards() {
    let machine = TestMachine::new("--cards 16Gi,16Gi");
    let (hami, unlimited) = (without_policy(&machine), "no memory limit, no cores limit");
    let by_card = hami.with("CUDA_DEVICE_MEMORY_LIMIT", "1g").with("CUDA_DEVICE_MEMORY_LIMIT_1", "2g");
    let expected = ["memory 1.0 GiB, cores 20%", "memory 2.0 GiB, no cores limit"];
    assert_both_give(&machine, &by_card.with("CUDA_DEVICE_SM_LIMIT_0", "20"), &expected, true);

    let on_a_missing_card = hami.with("CUDA_DEVICE_MEMORY_LIMIT_2", "1g");
    assert_both_give(&machine, &on_a_missing_card, &[unlimited, unlimited], false);
}

#[test]
fn doctor_says_which_requests_have_no_effect() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--cores 30 --burst");
    for (name, value, words) in [
        ("CUDA_TASK_PRIORITY", "0", "CUDA_TASK_PRIORITY=0 is ignored"),
        ("CUDA_DISABLE_CONTROL", "true", "CUDA_DISABLE_CONTROL is ignored"),
        ("ALIQUOT_BOARD", "", "burst and priority have no effect"),
        ("ALIQUOT_BOARD", "/gone", "/gone does not exist"),
    ] {
        // The shim warns of the same things, so its log is turned off.
        let mut doctor = tenant.with(name, value).command(release_binary("aliquot"));
        assert_says(doctor.arg("doctor").env("ALIQUOT_LOG", "off"), true, words);
    }
}

#[test]
fn a_share_that_limits_nothing_is_still_reported_if_it_stops_cuda() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--cores 100").with("ALIQUOT_LEDGER", "");
    assert_eq!(tenant.probe(Route::DLSYM).status("init"), NOT_PERMITTED);
    assert_says(tenant.command(release_binary("aliquot")).arg("doctor"), false, "ALIQUOT_LEDGER is not set");
}

#[test]
#[ignore = "needs root, for namespaces"]
fn in_a_container_doctor_reports_a_missing_preload_list_and_top_finds_the_ledger() {
    let machine = TestMachine::new("");
    let at = |name: &str| machine.scratch().join(name).to_str().unwrap().to_owned();
    stdout_of(&mut machine.aliquot(&format!("install --with-command {}", at("installed"))));
    fs::write(at("preload"), at("installed/libaliquot.so")).unwrap();
    fs::write(at("policy"), r#"{"version":1,"memory":"2Gi"}"#).unwrap();
    let mounts =
        [[at("policy"), "/etc/aliquot/policy.json".into()], [at("preload"), "/etc/ld.so.preload".into()]];
    let aliquot =
        |mounts| machine.in_container(&machine.tenant(""), mounts, at("installed/aliquot").as_ref());

    assert_says(aliquot(&mounts).arg("doctor"), true, "1 card of 2.0 GiB");
    assert_says(aliquot(&mounts[..1]).arg("doctor"), false, "/etc/ld.so.preload is missing");
    let mut shell = machine.in_container(&machine.tenant(""), &mounts, "sh".as_ref());
    shell
        .args(["-c", "printf 'init\\ncontext 0\\n' | \"$0\"; \"$1\" top --json"])
        .arg(probe_program(Route::DLSYM));
    let status = stdout_of(shell.arg(at("installed/aliquot")));
    assert!(
        status.contains("this container") && status.contains(&format!("\"memory_peak\": {}", 300 * MIB)),
        "{status}"
    );
}
