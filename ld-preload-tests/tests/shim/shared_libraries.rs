//! The shim shares CUDA, NVML and the environment with the program. Whatever the program or the driver does to them, the
//! cap holds, or CUDA is refused with a line that says why.

use std::fs;
use std::path::{Path, PathBuf};

use aliquot_simulator::{Condition, Machine};
use ld_preload_tests::*;

use crate::memory_kinds::MEASURED_AFTERWARDS;

/// Runs the steps of `programs/copies.c` under a cap of 1 GiB, and returns what they printed and what the shim said.
///
/// In the steps, `FIT` is the simulated CUDA, `COPY` is a copy of it under another name, `NVML` is the simulated NVML,
/// and `UNFIT` and `UNFIT-NVML` do not start.
fn search(machine: &TestMachine, steps: &str) -> [String; 2] {
    let unfit = |name: &str, soname: &str| {
        compile("copies.c", name, &["-shared", "-fPIC", "-DSTATUS=803", &format!("-Wl,-soname,{soname}")])
    };
    let (fit, copy) = (machine.libraries().join("libcuda.so.1"), machine.scratch().join("copy.so"));
    fs::copy(&fit, &copy).unwrap();
    let expand = |word: &str| match word {
        "FIT" => fit.clone(),
        "COPY" => copy.clone(),
        "NVML" => machine.libraries().join("libnvidia-ml.so.1"),
        "UNFIT" => unfit("unfit-cuda.so", "libcuda.so.1"),
        "UNFIT-NVML" => unfit("unfit-nvml.so", "libnvidia-ml.so.1"),
        word => PathBuf::from(word),
    };
    let mut command = machine.tenant("--memory 1Gi").command(compile("copies.c", "copies", &[]));
    let output = command.args(steps.split(' ').map(expand)).output().unwrap();
    assert!(output.status.success(), "{steps}: {output:?}");
    [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap())
}

#[test]
fn the_cap_holds_on_whichever_copy_of_the_driver_starts() {
    let machine = TestMachine::new("");
    for steps in [
        "try UNFIT close - use libcuda.so.1",
        "try UNFIT close - resolve FIT",
        "try UNFIT use FIT",
        "try UNFIT resolve FIT",
        "try UNFIT use COPY",
    ] {
        assert_eq!(search(&machine, steps)[0], "803;0 1024 2;", "{steps}");
    }
    assert_eq!(search(&machine, "try FIT close - use FIT")[0], "0;0 1024 2;");
    assert_eq!(search(&machine, "nvml UNFIT-NVML close - nvml NVML")[0], "803 0;0 1024;");
}

#[test]
fn a_driver_that_the_hooks_cannot_serve_is_refused_with_the_reason() {
    let machine = TestMachine::new("");
    for (steps, statuses, cause) in [
        ("try FIT use COPY", "0;800;", "another copy of libcuda"),
        ("isolate FIT use FIT", "100;0 1024 2;", "dlmopen has loaded libcuda"),
    ] {
        let [printed, said] = search(&machine, steps);
        assert_eq!((&*printed, said.matches(cause).count()), (statuses, 1), "{said}");
    }
}

#[test]
fn a_library_that_is_bound_past_the_hooks_gets_a_warning() {
    let machine = TestMachine::new("");
    let driver = machine.libraries().join("libcuda.so.1");
    let flags = ["-shared", "-fPIC", "-DPLUGIN", "-Wl,--no-as-needed", driver.to_str().unwrap()];
    let plugin = compile("lookups.c", "deep-plugin.so", &flags).display().to_string();
    for (steps, warnings) in
        [(format!("deep {plugin}"), 1), (format!("use {plugin}"), 0), ("deep FIT".into(), 0)]
    {
        let [printed, said] = search(&machine, &steps);
        let seen = said.matches("deep-plugin.so\" was loaded with RTLD_DEEPBIND").count();
        assert_eq!(
            (&*printed, seen, said.matches("DEEPBIND").count()),
            ("0 1024 2;", warnings, warnings),
            "{said}"
        );
    }
}

#[test]
fn dlopen_still_searches_the_folders_of_its_caller() {
    let machine = TestMachine::new("");
    compile("copies.c", "beside.so", &["-shared", "-fPIC", "-DSTATUS=803"]);
    let program = compile("copies.c", "copies-with-runpath", &["-Wl,--enable-new-dtags,-rpath,$ORIGIN"]);
    assert_eq!(stdout_of(machine.tenant("--memory 1Gi").command(program).args(["try", "beside.so"])), "803;");
}

#[test]
fn memory_that_only_the_driver_can_size_stays_under_the_cap_after_nvml_fails() {
    for kind in MEASURED_AFTERWARDS.iter().filter(|&&kind| kind != "green").chain(&["context"]) {
        let machine = TestMachine::new("");
        let mut probe = machine.tenant("--memory 2Gi").cuda();
        Machine::open(&machine.machine_dir()).unwrap().set_condition(0, Condition::Lost).unwrap();

        assert!(!probe.fill_with(kind, 200 * MIB).is_empty(), "{kind}");
        probe.ok("fill");

        let held = machine.card(0).used_bytes / MIB;
        assert!((2000..=2048).contains(&held), "{kind}: {held}");
        assert_eq!(probe.stderr().matches("NVML has stopped reporting").count(), 1, "{}", probe.stderr());
    }
}

#[test]
fn a_program_that_shuts_nvml_down_too_often_keeps_its_cap() {
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("--memory 2Gi").cuda();
    probe.ok("nvml-shut-down");
    probe.fill_with("context", 0);
    probe.ok("fill");
    assert_eq!(machine.card(0).peak_used_bytes, 2048 * MIB);
    assert!(!probe.stderr().contains("NVML"), "{}", probe.stderr());
}

#[test]
fn a_process_that_clears_its_variables_keeps_its_share() {
    for (commands, cap_mib) in [
        ("clear-variables", 1024),
        ("nvml-memory continue-in-child clear-variables", 1024),
        ("set-memory-variable nvml-memory clear-variables continue-in-child", 600),
    ] {
        let machine = TestMachine::new("");
        let mut probe = machine.tenant("--memory 1Gi").probe(Route::DLSYM);
        commands.split(' ').for_each(|command| _ = probe.ok(command));
        probe.with_context().ok("fill");
        assert_eq!(machine.card(0).peak_used_bytes, cap_mib * MIB, "{commands}");
    }
}

#[test]
fn a_process_that_leaves_its_folder_still_finds_a_ledger_with_a_relative_path() {
    let machine = TestMachine::new("");
    let mut command = machine.tenant("--memory 1Gi").command(probe_program(Route::DLSYM));
    let mut probe = Probe::start(command.env("ALIQUOT_LEDGER", "ledger").current_dir(machine.scratch()));
    for command in ["nvml-memory", "leave-folder", "init", "context 0", "fill"] {
        probe.ok(command);
    }
    assert_eq!(machine.card(0).used_bytes, 1024 * MIB);
}

#[test]
#[ignore = "needs root, for namespaces"]
fn a_container_that_changes_its_root_keeps_its_cap_or_is_refused() {
    let machine = TestMachine::new("");
    let policy = machine.scratch().join("policy.json");
    fs::write(&policy, r#"{"version":1,"memory":"1Gi"}"#).unwrap();
    let mounts = [[&*policy, Path::new("/etc/aliquot/policy.json")].map(|path| path.display().to_string())];
    let tenant = machine.tenant("--memory 2Gi").with("ALIQUOT_POLICY", "");
    let start = || Probe::start(&mut machine.in_container(&tenant, &mounts, &probe_program(Route::DLSYM)));

    let mut early = start();
    for command in ["driver-version", "change-root"] {
        early.ok(command);
    }
    assert_eq!(early.status("init"), NOT_PERMITTED);
    assert!(early.stderr().contains("chroot"), "{}", early.stderr());

    let mut late = start().with_context();
    for command in ["change-root", "fill"] {
        late.ok(command);
    }
    assert_eq!(machine.card(0).used_bytes, 1024 * MIB);
}
