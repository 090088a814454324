//! The shim seldom asks NVML what a process holds, because that call is slow. The cap must stay exact all the same.

use std::time::Instant;

use ld_preload_tests::*;

/// Runs `action`, and fails if NVML is asked for its process list more than `most` times. Ten more calls are allowed
/// for each second that the action takes, because the shim also counts on a timer.
#[track_caller]
fn assert_few_list_calls(machine: &TestMachine, most: u64, action: impl FnOnce()) {
    let (before, began) = (machine.card(0).process_list_calls, Instant::now());
    action();
    let (lists, most) =
        (machine.card(0).process_list_calls - before, most + began.elapsed().as_millis() as u64 / 100);
    assert!(lists <= most, "NVML's process list was read {lists} times, and {most} are allowed");
}

#[test]
fn new_kernels_that_take_no_memory_need_no_nvml_query() {
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("--memory 1Gi").cuda();
    assert_few_list_calls(&machine, 4, || _ = probe.ok("new-kernels 2000 0"));
}

#[test]
fn many_kernels_that_each_take_a_page_need_few_queries_and_are_soon_charged_in_full() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 8Gi");
    let mut probe = tenant.cuda();
    assert_few_list_calls(&machine, 25, || _ = probe.ok("new-kernels 500 1"));
    eventually("all the kernels are charged", || tenant.charged_bytes(0) == 1300 * MIB);
}

#[test]
fn an_allocation_cannot_use_memory_that_is_taken_but_not_yet_counted() {
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("--memory 8Gi").cuda();
    probe.ok("new-kernels 100 1");
    assert_eq!(probe.allocate("linear", 7694 * MIB), None);
    assert!(probe.allocate("linear", 7692 * MIB).is_some());
    assert_eq!([machine.card(0).used_bytes, machine.card(0).peak_used_bytes], [8192 * MIB; 2]);
}

#[test]
fn loading_new_kernels_stops_at_the_cap() {
    for flags in ["", "--unsupported cuMemGetInfo_v2"] {
        let machine = TestMachine::new(flags);
        let mut probe = machine.tenant("--memory 1Gi").cuda();
        assert_eq!(probe.status("new-kernels 500 1"), OUT_OF_MEMORY);
        assert_eq!(machine.card(0).peak_used_bytes, 1026 * MIB, "{flags}");
    }
}

#[test]
fn asking_for_free_memory_needs_no_query_until_the_card_has_changed() {
    let machine = TestMachine::new("--hmm");
    let mut probe = machine.tenant("--memory 1Gi").cuda();
    probe.ok(&format!("touch {}", 2 * MIB));
    assert_few_list_calls(&machine, 2, || {
        for round in 1..=100 {
            probe.allocate("linear", 2 * MIB).unwrap();
            assert_eq!(probe.ok("info")[1], (720 - 2 * round) * MIB);
        }
    });
    probe.ok(&format!("touch {}", 2 * MIB));
    assert_eq!(probe.ok("info")[1], 518 * MIB);
}
