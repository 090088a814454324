//! The shim writes the limiter's decisions to the file in `ALIQUOT_TRACE`, and `aliquot trace` summarises them.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use ld_preload_tests::*;
use serde_json::Value;

const VARIABLE: &str = "ALIQUOT_TRACE";

/// Returns a folder for programs to run in, which is empty at first.
fn folder(machine: &TestMachine) -> PathBuf {
    let folder = machine.scratch().join("folder");
    fs::create_dir_all(&folder).unwrap();
    folder
}

/// Returns the command `aliquot WORDS`, which runs in that folder and writes no trace.
fn aliquot(machine: &TestMachine, words: &str) -> Command {
    let mut command = machine.aliquot(words);
    command.current_dir(folder(machine)).env_remove(VARIABLE);
    command
}

/// Returns a command that briefly runs a busy program with 30 cores.
fn limited_load(machine: &TestMachine) -> Command {
    let mut command = aliquot(machine, "run --cores 30 --");
    command.arg(release_binary("aliquot")).args(["load", "matmul", "--seconds", "0.3"]);
    command
}

/// Starts a busy probe with 30 cores, which writes its trace to `file` in that folder.
fn traced_probe(machine: &TestMachine, file: &str) -> Probe {
    let mut run = aliquot(machine, "run --cores 30 --");
    let mut probe = Probe::start(run.arg(probe_program(Route::DLSYM)).env(VARIABLE, file)).with_context();
    probe.ok("spin-kernel 2000 0");
    probe
}

/// Runs `aliquot trace --json`, and returns its summary of each process.
fn processes(command: &mut Command) -> Vec<Value> {
    let summary: Value = serde_json::from_str(&stdout_of(command)).unwrap();
    summary["processes"].as_array().unwrap().clone()
}

#[test]
fn the_summary_of_a_trace_agrees_with_the_cards_own_figures() {
    let machine = TestMachine::new("");
    let probe = traced_probe(&machine, "job.trace");
    let mut clock = ProgressClock::start(&[probe.pid()]);
    eventually("the probe has had 1.2 s of the card", || machine.card(0).busy_ns > 1_200_000_000);
    let unstalled = clock.unstalled_fraction();
    drop(probe);

    let [process] = &processes(&mut aliquot(&machine, "trace job.trace --json"))[..] else {
        panic!("the trace should have one process")
    };
    let figure = |path| process.pointer(path).and_then(Value::as_f64).expect(path);
    let (charged, busy) = (figure("/charged_percent"), machine.card(0).busy_ns as f64 / 1e9);
    assert_eq!(figure("/limits/0/cores"), 30.0);
    assert!((24.0 * unstalled..36.0).contains(&charged), "{process}");
    assert!((0.8..1.2).contains(&(charged / 100.0 * figure("/covered_seconds") / busy)), "{busy} {process}");
    assert!((20.0 * unstalled..40.0).contains(&figure("/nvml/utilisation_percent")), "{process}");
    assert!(
        process["waits"][0]["reason"] == "tokens" && figure("/waits/0/percent") > 40.0 * unstalled,
        "{process}"
    );
    assert!(figure("/timings/clean_percent") > 50.0, "{process}");

    let input = File::open(folder(&machine).join("job.trace")).unwrap();
    let text = stdout_of(aliquot(&machine, "trace - --plot job.svg").stdin(input));
    assert!(text.contains(&format!("{charged:.1}% of the card, against 30.0% asked for")), "{text}");
    let picture = fs::read_to_string(folder(&machine).join("job.svg")).unwrap();
    assert!(picture.contains(&format!("Process {} on GPU-", process["pid"])), "{picture}");
}

#[test]
fn children_in_other_folders_share_a_trace_with_a_relative_name() {
    let machine = TestMachine::new("");
    let script = r#"set -e; for step in 1 2; do "$0" load matmul --seconds 0.3; mkdir below; cd below; done"#;
    let mut run = aliquot(&machine, "run --cores 30 -- sh -c");
    stdout_of(run.arg(script).arg(release_binary("aliquot")).env(VARIABLE, "job.trace"));
    assert_eq!(processes(&mut aliquot(&machine, "trace job.trace --json")).len(), 2);
}

#[test]
fn nothing_is_written_without_the_variable_or_with_an_empty_one() {
    let machine = TestMachine::new("");
    for command in [&mut limited_load(&machine), limited_load(&machine).env(VARIABLE, "")] {
        let output = command.output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
    assert_eq!(fs::read_dir(folder(&machine)).unwrap().count(), 0);
    let events = Command::new("grep").args(["-rl", r#""event":"snapshot""#]).arg(machine.scratch()).output();
    assert_eq!(String::from_utf8_lossy(&events.unwrap().stdout), "");
}

#[test]
fn a_tenant_with_only_a_memory_cap_writes_nothing_and_the_command_says_why() {
    let machine = TestMachine::new("");
    let mut run = aliquot(&machine, "run --memory 1Gi --");
    run.arg(release_binary("aliquot")).args(["load", "matmul", "--seconds", "0.3"]);
    stdout_of(run.env(VARIABLE, "job.trace"));
    assert_refused(&mut aliquot(&machine, "trace job.trace"), "a cores share or a priority");
}

#[test]
fn an_unwritable_trace_gives_one_warning_and_the_program_keeps_its_share() {
    let machine = TestMachine::new("");
    let probe = traced_probe(&machine, "missing/job.trace");
    assert_shares(&machine, &[("the probe", vec![probe.pid()], 30.0)]);
    let stderr = probe.stderr();
    assert!(stderr.lines().count() == 1 && stderr.contains("cannot write the trace"), "{stderr}");
}

#[test]
fn a_plot_never_overwrites_a_trace() {
    let machine = TestMachine::new("");
    stdout_of(limited_load(&machine).env(VARIABLE, "job.svg"));
    assert_refused(&mut aliquot(&machine, "trace --plot other.trace job.svg"), "must end in .svg");
    assert_refused(&mut aliquot(&machine, "trace --plot ./job.svg job.svg"), "is one of the traces");
    assert_eq!(processes(&mut aliquot(&machine, "trace job.svg --json")).len(), 1);
}
