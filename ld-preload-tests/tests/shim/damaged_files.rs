//! When a ledger, an activity record or their disk is damaged, the limits hold or CUDA stops with a clear error.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;

use ld_preload_tests::*;

const SIGBUS: i32 = 7;

fn ledger_of(tenant: &Tenant) -> File {
    File::options().write(true).open(tenant.variable("ALIQUOT_LEDGER")).unwrap()
}

#[test]
fn a_ledger_that_is_overwritten_or_truncated_stops_old_and_new_processes_with_a_reason() {
    let machine = TestMachine::new("");
    let damages: [fn(File); 4] = [
        |file| file.set_len(0).unwrap(),
        |file| file.set_len(100).unwrap(),
        |file| file.write_all_at(&vec![0; file.metadata().unwrap().len() as usize], 0).unwrap(),
        |file| file.write_all_at(&vec![0xff; file.metadata().unwrap().len() as usize], 0).unwrap(),
    ];
    for (index, damage) in damages.into_iter().enumerate() {
        let tenant = machine.tenant("--memory 1Gi --cores 50");
        let mut old = tenant.cuda();
        let held = old.allocate("linear", 700 * MIB);

        damage(ledger_of(&tenant));

        let mut new = tenant.probe(Route::DLSYM);
        for (probe, command) in [(&mut old, format!("alloc {}", 700 * MIB)), (&mut new, "init".into())] {
            assert_eq!(probe.status(&command), NOT_PERMITTED, "{index}: {command}");
            assert!(probe.stderr().contains(tenant.variable("ALIQUOT_LEDGER")), "{}", probe.stderr());
        }
        old.free(held);
        old.status("timed 1000 1");
    }
}

#[test]
fn a_corrupted_word_in_a_ledger_never_hangs_a_process_or_lifts_its_cap() {
    let machine = TestMachine::new("");
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let tenant = machine.tenant("--memory 1Gi --cores 50");
        let mut probe = tenant.cuda();
        probe.ok("timed 1000 1");

        let bytes = fs::read(tenant.variable("ALIQUOT_LEDGER")).unwrap();
        let in_use = Vec::from_iter((0..bytes.len()).step_by(8).filter(|&at| bytes[at..at + 8] != [0; 8]));
        let near = (random.choice(in_use).unwrap() + 8 * random.usize(..2)) as u64;
        // The last choice is a plausible number of bytes. Read as the time at which a debt is paid, it is at most
        // nine seconds away, even on a host that has just booted.
        let word =
            random.choice([0, 1, u64::MAX, random.clone().u64(..), random.clone().u64(..1 << 33)]).unwrap();
        ledger_of(&tenant).write_all_at(&word.to_le_bytes(), near).unwrap();

        probe.ok("timed 1000 1");
        let (status, held) = (probe.status("fill"), machine.process(&probe).memory_bytes);
        let is_explained = status == NOT_PERMITTED && probe.stderr().contains("is damaged");
        assert!(is_explained || (status, held) == (0, 1024 * MIB), "seed {seed}: {status}, {held}");
    }
}

#[test]
fn a_bus_error_of_the_programs_own_still_ends_it() {
    let machine = TestMachine::new("");
    let mut shell = machine.tenant("--memory 1Gi").command("sh");
    shell.args(["-c", "exec \"$0\" <<END\ninit\nbus-error\nEND"]).arg(probe_program(Route::DLSYM));
    assert_eq!(shell.output().unwrap().status.signal(), Some(SIGBUS));
}

#[test]
#[ignore = "needs root, to mount file systems"]
fn a_full_or_read_only_disk_is_reported_and_an_overlay_file_system_works() {
    let machine = TestMachine::new("");
    let tenant = machine
        .tenant("--memory 1Gi")
        .with("ALIQUOT_LEDGER", &format!("{}/disk/ledger", machine.scratch().display()));
    for dir in ["disk", "lower", "upper", "work"] {
        fs::create_dir(machine.scratch().join(dir)).unwrap();
    }
    let mounted = |mount: &str, then: &str| {
        let mut command = tenant.command("unshare");
        command.args(["--mount", "sh", "-c", &format!("mount {mount} disk && exec {then}")]);
        Probe::start(
            command
                .arg(probe_program(Route::DLSYM))
                .arg(release_binary("aliquot"))
                .current_dir(machine.scratch()),
        )
    };
    for (mount, cause) in
        [("-t tmpfs -o size=64k none", "No space left"), ("-t tmpfs -o ro none", "Read-only")]
    {
        let mut probe = mounted(mount, "\"$0\"");
        assert_eq!(probe.status("init"), NOT_PERMITTED);
        assert!(probe.stderr().contains(cause), "{}", probe.stderr());
    }

    let run = "env -u LD_PRELOAD -u ALIQUOT_LEDGER ALIQUOT_HOME=disk/home \"$1\" run --memory 1Gi -- \"$0\"";
    let mut probe =
        mounted("-t overlay -o lowerdir=lower,upperdir=upper,workdir=work none", run).with_context();
    for command in ["close-files", "fill"] {
        probe.ok(command);
    }
    assert_eq!([machine.card(0).used_bytes, probe.ok("nvml-memory")[2]], [1024 * MIB; 2]);
}

#[test]
fn a_programs_handler_gets_its_own_bus_errors_and_not_the_shims() {
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("--cores 50").probe(Route::DLSYM);
    for command in ["exit-on-bus-error", "init", "context 0", "timed 100 1"] {
        probe.ok(command);
    }

    // The shim has its activity record mapped, so its next write to the truncated file raises SIGBUS.
    let record = fs::read_dir(machine.board()).unwrap().next().unwrap().unwrap().path();
    fs::write(record, "").unwrap();
    probe.ok("timed 5000 3");

    probe.send("bus-error");
    // The program's handler exits with the number of the signal.
    assert_eq!(probe.wait().code(), Some(SIGBUS));
}
