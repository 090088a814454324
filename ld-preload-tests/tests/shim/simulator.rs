//! Tests the simulated driver without the shim. Each test covers a behaviour of real cards that the shim has to cope
//! with, so that the shim's own tests are fair. The last one covers `aliquot simulator create`.

use std::thread::sleep;
use std::time::Duration;

use ld_preload_tests::*;

#[test]
fn memory_is_taken_in_pages_and_shared_between_processes() {
    let machine = TestMachine::new("--cards 1Gi,2Gi --context 100Mi");
    let (mut first, mut second) = (machine.tenant("").cuda(), machine.tenant("").cuda());
    for (command, held_mib) in
        [("alloc 1", 102), ("alloc 1", 102), ("alloc 2097153", 106), ("allocate-module 3000000", 110)]
    {
        first.ok(command);
        assert_eq!(machine.process(&first).memory_bytes, held_mib * MIB, "{command}");
    }
    assert_eq!(second.ok("info")[..2], [896 * MIB, (896 - 210) * MIB]);
    assert_eq!(second.ok("total 1")[0], (2048 - 128) * MIB);

    drop(first);
    second.ok(&format!("alloc {}", 796 * MIB));
    assert_eq!(second.status("alloc 1"), OUT_OF_MEMORY);
}

#[test]
fn streams_of_one_context_overlap() {
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("").cuda();
    probe.ok("timed 300000 4");
    let busy_ms = machine.process(&probe).busy_ns / 1_000_000;
    assert!((300..600).contains(&busy_ms), "{busy_ms}");
}

#[test]
fn an_event_interval_includes_a_neighbours_slices() {
    let machine = TestMachine::new("");
    let (mut probe, mut neighbour) = (machine.tenant("").cuda(), machine.tenant("").cuda());
    neighbour.ok("spin-kernel 1000000 0");
    while machine.process(&neighbour).busy_ns == 0 {
        sleep(Duration::from_millis(10));
    }
    let [microseconds, ..] = probe.ok("timed 100000 1");
    assert!(microseconds >= 190_000, "{microseconds}");
    // The process's own time is the kernel, its gap and the two events. It includes no context switches.
    assert_eq!(machine.process(&probe).busy_ns, 100_000_000 + 1500 + 2 * 2100);
}

#[test]
fn utilisation_lags_behind_the_work() {
    let machine = TestMachine::new("--sample-period-ms 1000");
    let mut probe = machine.tenant("").cuda();
    probe.ok("spin-kernel 1000000 0");
    let mut readings = vec![probe.ok("nvml-utilisation")[0]];
    while readings.last() != Some(&100) && readings.len() < 200 {
        sleep(Duration::from_millis(100));
        readings.push(probe.ok("nvml-utilisation")[0]);
    }
    let polls = readings.len();
    readings.dedup();
    assert!(polls > 3 && readings.len() <= 3 && readings.last() == Some(&100), "{polls} polls: {readings:?}");
}

#[test]
fn nvml_reports_host_or_translated_pids() {
    for (flags, is_own) in [("", true), ("--host-pids", false)] {
        let machine = TestMachine::new(flags);
        let mut probe = machine.tenant("").cuda();
        let [count, pid, _] = probe.ok("nvml-processes");
        assert_eq!((count, pid == u64::from(probe.pid())), (1, is_own), "{flags}");
    }
}

#[test]
fn a_capture_runs_nothing_and_an_allocation_invalidates_it() {
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("").cuda();
    probe.ok("capture 1000 5");
    assert_eq!(probe.status("capture 1000 5 1"), 901);
    assert_eq!(machine.process(&probe).busy_ns, 0);
}

#[test]
fn a_refused_machine_leaves_no_folder_behind() {
    let machine = TestMachine::new("");
    let parent = machine.scratch().join("parent");
    std::fs::create_dir(&parent).unwrap();
    for flags in ["--cards 1Mi", "--cdi-spec /"] {
        for dir in ["new/machine", "."] {
            failure_of(machine.aliquot(&format!("simulator create {dir} {flags}")).current_dir(&parent));
            assert_eq!(std::fs::read_dir(&parent).unwrap().count(), 0, "{dir} {flags}");
        }
    }
}
