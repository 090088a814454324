//! How often the shim asks NVML what a process holds, and what it costs the books to ask less.

use std::time::Instant;

use ld_preload_tests::*;

/// Runs `action`, and fails if NVML lists processes more than `most` times, and ten more for each second.
#[track_caller]
fn assert_lists(machine: &TestMachine, most: u64, action: impl FnOnce()) {
    let (before, began) = (machine.card(0).process_list_calls, Instant::now());
    action();
    let (lists, most) =
        (machine.card(0).process_list_calls - before, most + began.elapsed().as_millis() as u64 / 100);
    assert!(lists <= most, "{lists} lists, and not at most {most}");
}

#[test]
fn new_kernels_that_take_no_memory_need_no_list() {
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("--memory 1Gi").cuda();
    assert_lists(&machine, 4, || _ = probe.ok("new-kernels 2000 0"));
}

#[test]
fn a_run_of_kernels_that_each_take_a_little_needs_few_lists_and_is_soon_charged_in_full() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 8Gi");
    let mut probe = tenant.cuda();
    assert_lists(&machine, 25, || _ = probe.ok("new-kernels 500 1"));
    eventually("all is charged", || tenant.charged_bytes(0) == 1300 * MIB);
}

#[test]
fn what_has_not_been_counted_yet_is_not_given_to_an_allocation() {
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("--memory 8Gi").cuda();
    probe.ok("new-kernels 100 1");
    assert_eq!(probe.allocate("linear", 7694 * MIB), None);
    assert!(probe.allocate("linear", 7692 * MIB).is_some());
    assert_eq!([machine.card(0).used_bytes, machine.card(0).peak_used_bytes], [8192 * MIB; 2]);
}

#[test]
fn a_run_of_new_kernels_stops_at_the_cap() {
    for flags in ["", "--unsupported cuMemGetInfo_v2"] {
        let machine = TestMachine::new(flags);
        let mut probe = machine.tenant("--memory 1Gi").cuda();
        assert_eq!(probe.status("new-kernels 500 1"), OUT_OF_MEMORY);
        assert_eq!(machine.card(0).peak_used_bytes, 1026 * MIB, "{flags}");
    }
}

#[test]
fn asking_for_free_memory_needs_no_list_until_the_card_has_changed() {
    let machine = TestMachine::new("--hmm");
    let mut probe = machine.tenant("--memory 1Gi").cuda();
    probe.ok(&format!("touch {}", 2 * MIB));
    assert_lists(&machine, 2, || {
        for round in 1..=100 {
            probe.allocate("linear", 2 * MIB).unwrap();
            assert_eq!(probe.ok("info")[1], (720 - 2 * round) * MIB);
        }
    });
    probe.ok(&format!("touch {}", 2 * MIB));
    assert_eq!(probe.ok("info")[1], 518 * MIB);
}
