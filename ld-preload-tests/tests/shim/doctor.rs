//! `aliquot doctor`.

use std::fs;
use std::process::Command;

use ld_preload_tests::*;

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
fn it_says_whether_a_limit_is_in_force_and_names_what_is_in_the_way() {
    let rig = Rig::new("");
    let (host, tenant) = (rig.tenant(""), rig.tenant("--memory 25% --cores 30"));
    for (place, is_in_force, words) in [
        (rig.tenant("--memory 25%"), true, "shows 1 card of 4.0 GiB"),
        (rig.tenant("--cores 100"), false, "No limit is in force"),
        (host.with("LD_LIBRARY_PATH", "").with("SIMULATED_GPU_DIR", ""), false, "No limit is in force"),
        (rig.tenant(""), false, "Simulated GPU of 16.0 GiB"),
        (host.with("CUDA_DEVICE_MEMORY_LIMIT", "1g"), false, "LD_PRELOAD does not name it"),
        (tenant.with("LD_PRELOAD", "/gone/libaliquot.so"), false, "/gone/libaliquot.so does not exist"),
        (tenant.with("ALIQUOT_POLICY", "/gone/policy.json"), false, "cannot read /gone/policy.json"),
        (tenant.with("ALIQUOT_LEDGER", "/gone/ledger"), false, "the folder of /gone/ledger"),
        (tenant.with("ALIQUOT_MEMORY", "512"), false, "has no unit"),
    ] {
        assert_says(place.command(release_binary("aliquot")).arg("doctor"), is_in_force, words);
    }
}

#[test]
fn it_examines_a_running_process() {
    let rig = Rig::new("");
    for (prefix, is_in_force, words) in [
        ("", true, "300 MiB held"),
        ("env -u LD_PRELOAD", false, "is not loaded"),
        ("env -u ALIQUOT_POLICY", false, "started under job, but has lost ALIQUOT_POLICY"),
    ] {
        let mut run = rig.aliquot(&format!("run --name job --memory 1Gi -- {prefix}"));
        let probe = Probe::start(run.arg(probe_program(Route::DLSYM))).with_context();
        assert_says(&mut rig.aliquot(&format!("doctor --pid {}", probe.pid())), is_in_force, words);
    }
    for (prefix, words) in
        [("ALIQUOT_MEMORY=512", "has no unit"), ("-u ALIQUOT_LEDGER", "ALIQUOT_LEDGER is not set")]
    {
        let mut run = rig.aliquot(&format!("run --memory 1Gi -- env {prefix}"));
        let mut probe = Probe::start(run.arg(probe_program(Route::DLSYM)));
        assert_eq!(probe.status("init"), NOT_PERMITTED);
        assert_says(&mut rig.aliquot(&format!("doctor --pid {}", probe.pid())), false, words);
    }
    assert!(failure_of(&mut rig.aliquot("doctor --pid 4999999")).1.contains("there is no process"));
}

#[test]
#[ignore = "needs root, for namespaces"]
fn in_a_container_it_misses_the_preload_list_and_top_finds_the_containers_ledger() {
    let rig = Rig::new("");
    let at = |name: &str| rig.scratch().join(name).to_str().unwrap().to_owned();
    stdout_of(&mut rig.aliquot(&format!("install --with-command {}", at("installed"))));
    fs::write(at("preload"), at("installed/libaliquot.so")).unwrap();
    fs::write(at("policy"), r#"{"version":1,"memory":"2Gi"}"#).unwrap();
    let mounts =
        [[at("policy"), "/etc/aliquot/policy.json".into()], [at("preload"), "/etc/ld.so.preload".into()]];
    let aliquot = |mounts| rig.contained(&rig.tenant(""), mounts, at("installed/aliquot").as_ref());

    assert_says(aliquot(&mounts).arg("doctor"), true, "1 card of 2.0 GiB");
    assert_says(aliquot(&mounts[..1]).arg("doctor"), false, "/etc/ld.so.preload is missing");
    let mut shell = rig.contained(&rig.tenant(""), &mounts, "sh".as_ref());
    shell
        .args(["-c", "printf 'init\\ncontext 0\\n' | \"$0\"; \"$1\" top --json"])
        .arg(probe_program(Route::DLSYM));
    let status = stdout_of(shell.arg(at("installed/aliquot")));
    assert!(
        status.contains("this container") && status.contains(&format!("\"memory_peak\": {}", 300 * MIB)),
        "{status}"
    );
}
