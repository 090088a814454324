//! Tests `aliquot run` and `aliquot demo`, the arguments that `aliquot docker` passes on, and how the command handles
//! bad input.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Instant;

use ld_preload_tests::*;

/// Runs a probe as the last word of `command`, and returns the size of the card that it sees.
fn card_size_mib(command: &mut Command) -> u64 {
    Probe::start(command.arg(probe_program(Route::DLSYM))).with_context().ok("total 0")[0] / MIB
}

#[test]
fn the_demo_shows_that_shares_hold_and_says_that_its_card_is_simulated() {
    let _lock = lock_timed_tests();
    let machine = TestMachine::new("");
    let mut demo = machine.aliquot("demo");
    let started = Instant::now();
    let (screen, stalls) = stdout_and_stalls_of(&mut demo);
    // A tenant that the host has stalled launches nothing, so the lower bounds apply to the rest of the time.
    let unstalled = 1.0 - stalls.div_duration_f64(started.elapsed());
    let (without, with) = screen.split_once("With aliquot").unwrap();
    // The last figure before each bar is what was received.
    let received = |part: &str| -> Vec<f64> {
        let figure =
            |line: &str| line.split_once('[')?.0.split([' ', '%']).rev().find_map(|word| word.parse().ok());
        part.lines().filter_map(figure).collect()
    };

    assert!(without.contains("SIMULATED") && received(without)[0] > 15_000.0, "{screen}");
    let [memory_a, time_a, memory_b, time_b] = received(with)[..] else { panic!("{screen}") };
    assert_eq!((memory_a, memory_b), (4096.0, 8192.0));
    for (time, share) in [(time_a, 30.0), (time_b, 60.0)] {
        assert!(((share - 8.0) * unstalled..share + 8.0).contains(&time), "{unstalled}:\n{screen}");
    }
}

#[test]
fn the_program_keeps_the_pid_arguments_and_variables_and_decides_the_exit_status() {
    let machine = TestMachine::new("");
    let shell = |script| {
        let mut command = machine.aliquot("run --memory 1Gi -- sh -c");
        command.args([script, "sh", "--cores", "a b"]).env("KEPT", "yes");
        command
    };
    let child = shell("echo $$ $KEPT \"$@\"; exit 7").stdout(std::process::Stdio::piped()).spawn().unwrap();
    let (pid, output) = (child.id(), child.wait_with_output().unwrap());

    assert_eq!(String::from_utf8_lossy(&output.stdout), format!("{pid} yes --cores a b\n"));
    assert_eq!(output.status.code(), Some(7));
    assert_eq!(shell("kill -TERM $$").status().unwrap().signal(), Some(15));
}

#[test]
fn run_keeps_the_callers_signal_dispositions() {
    let machine = TestMachine::new("");
    for trap in ["", "trap '' PIPE HUP;"] {
        let ignored = |prefix: &str| {
            let mut shell = machine.tenant("").command("sh");
            stdout_of(
                shell
                    .args(["-c", &format!("{trap} {prefix} grep SigIgn /proc/self/status")])
                    .arg(release_binary("aliquot")),
            )
        };
        assert_eq!(ignored("\"$0\" run --cores 30 --"), ignored(""), "{trap}");
    }
}

#[test]
fn the_share_applies_to_grandchildren() {
    let machine = TestMachine::new("");
    assert_eq!(
        card_size_mib(machine.aliquot("run --memory 2Gi -- sh -c").arg("cd / && env \"$0\"; true")),
        2048
    );
}

#[test]
fn neither_a_variable_nor_a_second_run_can_raise_the_share() {
    let machine = TestMachine::new("");
    for (inner, seen) in [("1Gi", 1024), ("50%", 2048)] {
        assert_eq!(
            card_size_mib(&mut machine.aliquot(&format!("run --memory 2Gi -- env ALIQUOT_MEMORY={inner}"))),
            seen
        );
        let mut nested = machine.aliquot("run --memory 2Gi --");
        assert_eq!(
            card_size_mib(nested.arg(release_binary("aliquot")).args(["run", "--memory", inner, "--"])),
            seen
        );
    }
}

#[test]
fn separate_runs_share_the_simulated_card() {
    let machine = TestMachine::new("");
    let simulated = |flags| {
        let mut command = machine.aliquot(&format!("run --simulate {flags} --"));
        command.env_remove("SIMULATED_GPU_DIR").env_remove("LD_LIBRARY_PATH");
        Probe::start(command.arg(probe_program(Route::Linked))).with_context()
    };
    let (mut first, mut second) = (simulated("--memory 2Gi"), simulated("--memory 1Gi"));
    first.ok("fill");
    second.ok("fill");

    let status = stdout_of(machine.aliquot("simulator status").env_remove("SIMULATED_GPU_DIR"));
    assert!(
        status.contains("3072 of 16384 MiB") && status.contains(&format!("PID {}: 2048 MiB", first.pid())),
        "{status}"
    );
}

#[test]
fn a_new_run_removes_only_the_ledgers_that_nobody_has_open() {
    let machine = TestMachine::new("");
    let (living, finished) = (machine.tenant("--memory 1Gi"), machine.tenant("--memory 1Gi"));
    let _probe = living.cuda();
    drop(finished.cuda());

    machine.tenant("--memory 1Gi");

    assert_eq!(
        [&living, &finished].map(|tenant| std::path::Path::new(tenant.variable("ALIQUOT_LEDGER")).exists()),
        [true, false]
    );
    assert_eq!(finished.cuda().ok("total 0")[0], 1024 * MIB);
}

#[test]
fn bad_input_is_named_and_nothing_runs() {
    let machine = TestMachine::new("");
    for (words, status, parts) in [
        ("run --memory 4096 -- echo", 2, ["--memory", "\"4096Mi\""]),
        ("run --memory -1 -- echo", 2, ["--memory", "negative"]),
        ("run --cores 0.3 -- echo", 2, ["--cores", "\"30\""]),
        ("run --cores 30 -- no-such-program", 127, ["no-such-program", "No such file"]),
        ("run --cores 30 -- /etc/passwd", 126, ["/etc/passwd", "Permission denied"]),
        ("run --simulate=/nowhere -- echo", 125, ["/nowhere", "simulator create"]),
        ("docker --cores 30 -- busybox", 125, ["`run`", "aliquot docker"]),
        ("install /proc/aliquot", 125, ["cannot create", "/proc/aliquot"]),
    ] {
        let (exited, message) = failure_of(&mut machine.aliquot(words));
        assert!(
            exited == status && parts.iter().all(|part| message.contains(part)),
            "{words}: {exited} {message}"
        );
    }
}

#[test]
fn a_share_flag_after_the_programs_name_gets_a_warning() {
    let machine = TestMachine::new("");
    let stderr = |words| String::from_utf8(machine.aliquot(words).output().unwrap().stderr).unwrap();
    assert!(stderr("run --cores 30 true --memory=2Gi").contains("--memory comes after \"true\""));
    assert_eq!(stderr("run --cores 30 -- true --memory=2Gi"), "");
}

#[test]
fn a_home_that_others_can_write_to_is_refused() {
    let machine = TestMachine::new("");
    let (_, message) = failure_of(machine.aliquot("run --cores 30 -- true").env("ALIQUOT_HOME", "/tmp"));
    assert!(message.contains("ALIQUOT_HOME is not usable"), "{message}");
}

#[test]
fn a_folder_after_simulate_is_used_or_else_the_error_asks_for_an_equals_sign() {
    let (default, named) = (TestMachine::new(""), TestMachine::new("--models Named"));
    let dir = named.machine_dir();
    let aliquot = |words: &str| default.aliquot(&words.replace("DIR", dir.to_str().unwrap()));
    for words in ["top --simulate DIR --json", "check --simulate DIR --only view"] {
        assert!(stdout_of(&mut aliquot(words)).contains("Simulated Named"), "{words}");
    }
    // These two take a command after their flags, so a folder there cannot be told from a program.
    for words in ["run --simulate DIR -- true", "docker --simulate DIR -- run image"] {
        assert_refused(aliquot(words).env("PATH", ""), "with an equals sign");
    }
}

#[test]
fn docker_mounts_the_trace_file_and_names_it_in_the_container() {
    let machine = TestMachine::new("");
    // In Docker's place, `echo` prints the arguments that Docker would get.
    std::os::unix::fs::symlink("/bin/echo", machine.scratch().join("docker")).unwrap();
    let run_with_trace = |trace: &str| {
        let mut command = machine.aliquot("docker --cores 30 -- run image");
        command.current_dir(machine.scratch()).env("PATH", machine.scratch()).env("ALIQUOT_TRACE", trace);
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap())
    };

    let trace = machine.scratch().join("job.trace");
    let [arguments, _] = run_with_trace("job.trace");
    let mount = format!("--mount type=bind,\"source={}\",target=/dev/aliquot-trace ", trace.display());
    assert!(arguments.contains(&mount) && trace.is_file(), "{arguments}");
    assert!(arguments.contains("--env ALIQUOT_TRACE=/dev/aliquot-trace "), "{arguments}");

    fs::write(&trace, "earlier events").unwrap();
    assert!(run_with_trace("job.trace")[0].contains(&mount));
    assert_eq!(fs::read_to_string(&trace).unwrap(), "earlier events");

    for (trace, warns) in [("", false), ("missing/job.trace", true)] {
        let [arguments, warnings] = run_with_trace(trace);
        assert!(!arguments.contains("aliquot-trace"), "{arguments}");
        assert_eq!(warnings.contains("cannot write the trace"), warns, "{warnings}");
    }
}

#[test]
fn a_tenant_that_starts_a_container_is_told_that_it_is_outside_the_share() {
    let machine = TestMachine::new("");
    std::os::unix::fs::symlink("/bin/echo", machine.scratch().join("docker")).unwrap();
    let aliquot = release_binary("aliquot");
    for inner in ["docker run image", &format!("{} docker --memory 8Gi -- run image", aliquot.display())] {
        let mut command = machine.aliquot(&format!("run --memory 1Gi -- {inner}"));
        let output = command.env("PATH", machine.scratch()).output().unwrap();
        assert!(
            output.status.success() && String::from_utf8_lossy(&output.stderr).contains("is outside"),
            "{output:?}"
        );
    }
}
