//! With heterogeneous memory management (HMM), memory from `malloc` can move to the card. The cap covers that too.

use ld_preload_tests::*;

#[test]
fn a_prefetch_that_does_not_fit_is_skipped_with_one_warning() {
    for (flags, version) in [("--hmm", 1), ("--hmm", 2), ("--hmm --managed-unlisted", 2)] {
        let machine = TestMachine::new(flags);
        let mut probe = machine.tenant("--memory 1Gi").cuda();
        for mib in [2048, 500, 2048] {
            probe.ok(&format!("prefetch {} {version}", mib * MIB));
        }
        assert_eq!(machine.card(0).peak_used_bytes, 800 * MIB, "{flags}");
        assert_eq!(probe.stderr().matches("pageable memory").count(), 1, "{}", probe.stderr());
    }
}

#[test]
fn other_prefetches_get_the_drivers_answer_and_no_warning() {
    for flags in ["", "--hmm"] {
        let machine = TestMachine::new(flags);
        let mut probe = machine.tenant("--memory 1Gi").cuda();
        let [managed, ..] = probe.ok(&format!("alloc-managed {}", 700 * MIB));
        probe.ok(&format!("prefetch {} 2 {managed}", 700 * MIB));
        // Without HMM, the driver refuses a prefetch to the card. With it, a prefetch to the host takes nothing.
        probe.ok(if flags.is_empty() { "place 1 0" } else { "place 2 0" });
        assert_eq!(probe.status(&format!("prefetch {} 2", 2048 * MIB)), u64::from(flags.is_empty()));
        assert_eq!(probe.stderr(), "");
    }
}

#[test]
fn pageable_memory_that_a_kernel_moves_to_the_card_is_charged_where_nvml_shows_it() {
    let machine = TestMachine::new("--hmm");
    let tenant = machine.tenant("--memory 1Gi");
    let mut probe = tenant.cuda();
    for mib in [2, 1000] {
        probe.ok(&format!("touch {}", mib * MIB));
    }
    eventually("the moved memory is charged", || {
        probe.ok("wait");
        tenant.charged_bytes(0) == 1304 * MIB
    });
    eventually("the shim reports the excess", || probe.stderr().contains("past the share"));
    assert_eq!(probe.status("alloc 1"), OUT_OF_MEMORY);
}
