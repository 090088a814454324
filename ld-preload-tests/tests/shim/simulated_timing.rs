//! The simulated driver's libraries take the same times as the H200 that they were modelled on.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ld_preload_tests::*;
use serde_json::Value;

/// Runs one measurement of `programs/timing.c`, and returns its figures by name.
fn measure(machine: &TestMachine, what: &str) -> BTreeMap<String, u64> {
    let output = stdout_of(machine.tenant("").command(compile("timing.c", "timing", &["-O2"])).arg(what));
    let figure = |(name, figure): (&str, &str)| (name.to_owned(), figure.parse().unwrap());
    output.lines().map(|line| figure(line.split_once(' ').unwrap())).collect()
}

#[test]
fn kernels_and_events_take_the_card_time_that_they_take_on_an_h200() {
    let nanoseconds = measure(&TestMachine::new(""), "card");
    for (name, expected) in [("queued", 2900), ("plain", 1500), ("timed", 3600), ("untimed", 1500)] {
        assert!(nanoseconds[name].abs_diff(expected) <= 10, "{name}: {nanoseconds:?}");
    }
    // On an idle card, the time includes the simulator's own work in the launch call.
    assert!((8100..10_000).contains(&nanoseconds["idle"]), "{nanoseconds:?}");
}

#[test]
fn calls_take_the_hosts_time_unless_that_is_turned_off() {
    let [with_costs, without] =
        ["", "--no-host-costs"].map(|flags| measure(&TestMachine::new(flags), "host"));
    for (name, cost) in [("launch", 4400), ("timed", 1800), ("untimed", 500), ("query", 500)] {
        let added = with_costs[name].saturating_sub(without[name]);
        assert!((cost * 3 / 4..cost + 700).contains(&added), "{name}: {with_costs:?} against {without:?}");
    }
}

#[test]
fn a_launch_blocks_once_the_queue_is_full() {
    for (flags, depth) in [("", 1022), ("--queue-depth 7", 7)] {
        assert_eq!(measure(&TestMachine::new(flags), "depth")["queued"], depth);
    }
}

#[test]
fn only_a_timed_event_waits_for_a_neighbours_slice() {
    for (flags, waits) in [("", 1), ("--event-ns 0", 1), ("--immediate-events", 0)] {
        let machine = TestMachine::new(&format!("--slice-us 1000000 --switch-us 100000 {flags}"));
        let mut neighbour = machine.tenant("").cuda();
        neighbour.ok("spin-kernel 1000000 0");
        eventually("the neighbour has the card", || machine.card(0).switches > 0);
        let pending = measure(&machine, "stamp");
        assert_eq!((pending["untimed"], pending["timed"]), (0, waits), "{flags}");
    }
}

#[test]
fn a_call_for_samples_delays_an_allocation_in_another_process_and_is_counted() {
    let machine = TestMachine::new("--sample-call-us 800000");
    let (mut poller, mut other) = (machine.tenant("").cuda(), machine.tenant("").cuda());
    poller.ok("nvml-processes");
    let began = Instant::now();
    poller.send("nvml-samples");
    eventually("the call has begun", || machine.card(0).sample_calls == 1);
    other.ok("alloc 8388608");
    assert!(began.elapsed() >= Duration::from_millis(800));

    let status: Value =
        serde_json::from_str(&stdout_of(&mut machine.aliquot("simulator status --json"))).unwrap();
    assert_eq!([&status[0]["sample_calls"], &status[0]["process_list_calls"]], [1, 1]);
}

#[test]
fn samples_and_lists_use_own_or_host_pids_as_the_driver_version_does() {
    for (flags, are_own) in
        [("", [true, true]), ("--pids mixed", [true, false]), ("--pids host", [false, false])]
    {
        let machine = TestMachine::new(&format!("--sample-period-ms 20 {flags}"));
        let mut probe = machine.tenant("").cuda();
        probe.ok("spin-kernel 100000 0");
        eventually("there is a sample", || probe.status("nvml-samples") == 0);
        let pids = ["nvml-processes", "nvml-samples"].map(|question| probe.ok(question)[1]);
        assert_eq!(pids.map(|pid| pid == u64::from(probe.pid())), are_own, "{flags}");
    }
}

#[test]
fn impossible_timing_is_refused() {
    let machine = TestMachine::new("");
    for (flags, cause) in [
        ("--slice-us 0", "a time slice lasts"),
        ("--switch-us 18446744073709551615", "a switch lasts"),
        ("--event-ns 2000000", "at most 1 ms"),
        ("--queue-depth 0", "a queue holds"),
        ("--samples true --no-process-samples", "cannot be used with"),
    ] {
        assert_refused(
            machine.aliquot(&format!("simulator create other {flags}")).current_dir(machine.scratch()),
            cause,
        );
    }
}
