//! Every kind of memory in `programs/memory_kinds.h`, judged by the card's own books.

use ld_preload_tests::*;

const CAP: u64 = 1024 * MIB;
const PIECE: u64 = 64 * MIB;

/// Their size is known beforehand, so the card never holds more than the cap.
pub const RESERVED_FIRST: [&str; 18] = [
    "linear",
    "linear-freed-async",
    "pitched",
    "managed",
    "async",
    "async-per-thread",
    "pool",
    "pool-per-thread",
    "destroyed-pool",
    "block",
    "mapped",
    "retained",
    "exported",
    "graph",
    "uploaded",
    "captured",
    "context",
    "gl-context",
];
/// Only the driver knows their size, so it may hold one more for a moment.
pub const UNDONE: [&str; 8] =
    ["array", "array-3d", "mipmap", "module", "library", "queried", "stack", "green"];

/// Fills a tenant with one kind, gives that back, and fills it with plain memory.
fn assert_capped(flags: &str, route: Route, kind: &str) {
    let machine = TestMachine::new(flags);
    let tenant = machine.tenant("--memory 1Gi");
    let mut probe = tenant.probe(route);
    for command in ["init", "primary-context 0"] {
        probe.ok(command);
    }
    let case = format!("{kind} by {route:?} with {flags:?}");
    let piece = if kind.ends_with("context") { 300 * MIB } else { PIECE };

    let tokens = probe.fill_with(kind, piece);
    let card = machine.card(0);
    assert!(
        (CAP - piece - 2 * MIB..=CAP).contains(&card.used_bytes),
        "{case}: {} MiB",
        card.used_bytes / MIB
    );
    let most = if UNDONE.contains(&kind) { CAP + PIECE } else { CAP };
    assert!(card.peak_used_bytes <= most, "{case}: {} MiB at the peak", card.peak_used_bytes / MIB);
    assert_eq!(probe.ok("info")[1], CAP - card.used_bytes, "{case}");

    probe.free(tokens);
    probe.ok("fill");
    assert_eq!(machine.card(0).used_bytes, CAP, "{case}");
    assert_eq!(probe.ok("info")[1], 0, "{case}");
}

#[test]
fn every_kind_fills_the_share_and_no_more_through_every_route() {
    for route in [Route::Linked, Route::DLSYM, Route::RESOLVER] {
        RESERVED_FIRST.iter().chain(&UNDONE).for_each(|kind| assert_capped("--host-pids", route, kind));
    }
}

#[test]
fn every_kind_is_capped_without_nvml() {
    for kind in RESERVED_FIRST.iter().chain(&UNDONE).filter(|kind| **kind != "exported") {
        assert_capped("--unsupported nvmlInit_v2,nvmlInitWithFlags", Route::DLSYM, kind);
    }
}

#[test]
fn pools_are_capped_where_the_driver_will_not_describe_them() {
    for missing in [
        "cuMemPoolGetAttribute,cuDeviceGetGraphMemAttribute",
        "cuStreamGetCaptureInfo,cuStreamGetCaptureInfo_v2",
    ] {
        for kind in ["async", "pool", "graph", "captured"] {
            assert_capped(&format!("--unsupported {missing}"), Route::DLSYM, kind);
        }
    }
    assert_capped("--unsupported cuDeviceGetMemPool,cuDeviceGetDefaultMemPool", Route::DLSYM, "async");
}

#[test]
fn what_a_pool_keeps_counts_until_it_is_trimmed() {
    for kind in ["pool", "graph"] {
        let machine = TestMachine::new("");
        let tenant = machine.tenant("--memory 1Gi");
        let mut probe = tenant.cuda();
        let tokens = probe.fill_with(kind, 256 * MIB);
        probe.free(tokens);
        assert_eq!([tenant.charged_bytes(0), machine.card(0).peak_used_bytes], [812 * MIB; 2], "{kind}");

        probe.ok("trim");
        assert_eq!(tenant.charged_bytes(0), 300 * MIB, "{kind}");
    }
}

#[test]
fn a_pool_that_shrinks_at_a_wait_leaves_its_room_to_a_sibling() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 2Gi");
    let (mut first, mut sibling) = (tenant.cuda(), tenant.cuda());
    let tokens = first.fill_with("async", PIECE);
    first.free(tokens);
    assert!(sibling.allocate("linear", 1448 * MIB).is_some());
}

#[test]
fn small_pieces_of_a_pool_use_what_it_has_reserved_and_never_make_it_overshoot() {
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("--memory 400Mi").cuda();
    assert_eq!(probe.fill_with("async", MIB).len(), 96);
    assert_eq!(machine.card(0).peak_used_bytes, 396 * MIB);
}

#[test]
fn a_pools_first_step_is_undone_if_it_does_not_fit() {
    for flags in ["", "--unsupported cuEventCreate", "--unsupported cuEventQuery"] {
        let machine = TestMachine::new(flags);
        let mut probe = machine.tenant("--memory 310Mi").cuda();
        assert_eq!((probe.allocate("async", MIB), machine.card(0).used_bytes), (None, 300 * MIB), "{flags}");
    }
}

#[test]
fn reserving_addresses_is_free_and_blocks_outlive_their_context() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 8000Mi");
    let mut probe = tenant.cuda();
    probe.ok(&format!("reserve {}", 64_u64 << 30));
    let tokens = probe.fill_with("mapped", 20 * MIB);
    assert_eq!((tokens.len(), machine.card(0).peak_used_bytes), (385, 8000 * MIB));

    probe.ok("destroy");
    assert_eq!(tenant.charged_bytes(0), 7700 * MIB);
    probe.free(tokens);
    assert_eq!(tenant.charged_bytes(0), 0);
}

#[test]
fn the_hosts_memory_is_free_and_a_numa_node_is_never_taken_for_a_card() {
    let machine = TestMachine::new("");
    for (place, kind) in
        ["2 0", "3 0", "3 3", "3 9"].iter().flat_map(|place| [(place, "block"), (place, "graph")])
    {
        let tenant = machine.tenant("--memory 1Gi");
        let mut probes = [machine.tenant("").cuda(), tenant.cuda()];
        let [bare, limited] = probes.each_mut().map(|probe| {
            probe.ok(&format!("place {place}"));
            probe.status(&format!("allocate-{kind} {}", 2048 * MIB))
        });
        assert_eq!((limited, tenant.charged_bytes(0)), (bare, 300 * MIB), "{kind} at {place}");
    }
    let mut probe = machine.tenant("--memory 1Gi").cuda();
    probe.ok("place 3 0");
    assert!(probe.allocate("pool", 2048 * MIB).is_some());
}

#[test]
fn memory_is_charged_to_the_card_that_it_names_and_not_to_the_current_one() {
    let machine = TestMachine::new("--cards 16Gi,16Gi");
    for kind in ["block", "pool", "graph"] {
        let tenant = machine.tenant("--memory 1Gi");
        let mut probe = tenant.cuda();
        probe.ok("place 1 1");
        probe.fill_with(kind, 256 * MIB);
        assert_eq!([tenant.charged_bytes(0), tenant.charged_bytes(1)], [300 * MIB, CAP], "{kind}");
    }
}

#[test]
fn a_locality_domain_is_charged_to_its_card() {
    let machine = TestMachine::new("--cards 16Gi,16Gi");
    for kind in ["block", "pool", "graph"] {
        let tenant = machine.tenant("--memory 1Gi");
        let mut probe = tenant.cuda();
        // Card 1, domain 1. The last two bytes are not part of the location, and may hold anything.
        probe.ok(&format!("place 6 {}", 0x7700_0101));
        assert_eq!(probe.fill_with(kind, 256 * MIB).len(), 4, "{kind}");
        assert_eq!(
            [tenant.charged_bytes(0), tenant.charged_bytes(1), machine.card(1).peak_used_bytes],
            [300 * MIB, CAP, CAP]
        );
    }
}

#[test]
fn a_free_that_is_still_queued_makes_room() {
    let _lock = lock_timed_tests();
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("--memory 1Gi").cuda();
    probe.ok(&format!("free-behind-kernel {} 100000", 512 * MIB));
    assert!(probe.allocate("linear", 512 * MIB).is_some());
    assert!(machine.card(0).peak_used_bytes <= CAP);
}

#[test]
fn a_refusal_does_not_wait_for_a_collective_that_the_thread_has_yet_to_complete() {
    for flags in ["", "--unsupported cuEventCreate"] {
        let machine = TestMachine::new(flags);
        let mut probe = machine.tenant("--memory 1Gi").cuda();
        probe.ok(&format!("free-behind-kernel {} 0", 512 * MIB));
        let began = std::time::Instant::now();
        assert_eq!(probe.allocate("linear", 512 * MIB), None, "{flags}");
        assert!(began.elapsed().as_secs() < 2, "{flags}");

        machine.tenant("").cuda().ok(&format!("free-behind-kernel {MIB} 0"));
        probe.ok("wait");
        assert!(probe.allocate("linear", 512 * MIB).is_some(), "{flags}");
    }
}

#[test]
fn imported_memory_is_not_counted_again_whether_or_not_nvml_shows_it() {
    for (flags, kind) in
        ["", "--imports-listed"].iter().flat_map(|flags| [(flags, "ipc"), (flags, "imported")])
    {
        let machine = TestMachine::new(flags);
        let mut probe = machine.tenant("--memory 1Gi").cuda();
        let import = probe.allocate(kind, 500 * MIB);
        assert_eq!(probe.ok("info")[1], 724 * MIB, "{kind} {flags}");
        probe.free(import);
        probe.allocate("module", 100 * MIB);
        assert_eq!(probe.ok("info")[1], 624 * MIB, "{kind} {flags}");
    }
}

#[test]
fn code_cannot_hide_behind_managed_memory_that_nvml_leaves_out() {
    let machine = TestMachine::new("--managed-unlisted");
    let mut probe = machine.tenant("--memory 1Gi").cuda();
    probe.allocate("managed", 400 * MIB);
    assert_eq!(probe.fill_with("module", PIECE).len(), 5);
}

#[test]
fn what_a_launch_takes_unasked_is_counted_at_once_and_goes_over_only_once() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 1Gi");
    let mut probe = tenant.cuda();
    probe.ok("deep-kernel 2048");
    assert_eq!([tenant.charged_bytes(0), machine.card(0).used_bytes], [518 * MIB; 2]);

    let tokens = probe.fill_with("launched", PIECE);
    assert_eq!(machine.card(0).peak_used_bytes, 518 * MIB + 8 * PIECE);
    assert!(probe.stderr().contains("the driver took 64 MiB for a launch"), "{}", probe.stderr());
    assert_eq!(probe.status("alloc 1"), OUT_OF_MEMORY);

    probe.free(tokens);
    assert!(probe.allocate("launched", PIECE).is_some());
}

#[test]
fn a_heap_counts_from_its_limit_though_the_driver_takes_it_at_a_launch() {
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("--memory 1Gi").cuda();
    probe.ok("timed 1 1");
    assert_eq!(probe.allocate("heap", 2048 * MIB), None);
    probe.allocate("heap", 500 * MIB).unwrap();
    probe.ok("fill");
    probe.ok("timed 1 1");
    assert_eq!(
        [machine.card(0).used_bytes, machine.card(0).peak_used_bytes, probe.ok("info")[1]],
        [CAP, CAP, 0]
    );
}

#[test]
fn a_green_context_brings_the_primary_one_and_takes_its_memory_along() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 1Gi");
    let mut probe = tenant.probe(Route::RESOLVER);
    probe.ok("init");
    let green = probe.allocate("green", 0).unwrap();
    assert_eq!(tenant.charged_bytes(0), 308 * MIB);
    probe.ok(&format!("enter-green {green}"));
    probe.ok("fill");
    assert_eq!(machine.card(0).used_bytes, CAP);

    probe.free([green]);
    assert_eq!([tenant.charged_bytes(0), machine.card(0).used_bytes], [0, 0]);
}

#[test]
fn idle_pools_make_room_for_what_only_the_driver_can_size() {
    for kind in ["module", "array", "stack"] {
        let machine = TestMachine::new("");
        let mut probe = machine.tenant("--memory 1Gi").cuda();
        let tokens = probe.fill_with("pool", PIECE);
        probe.free(tokens);
        assert!(probe.allocate(kind, 256 * MIB).is_some(), "{kind}");
        assert!(machine.card(0).used_bytes <= CAP, "{kind}");
    }
}

#[test]
fn a_heap_that_is_not_yet_taken_is_not_lent_to_the_stack() {
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("--memory 1Gi").cuda();
    probe.ok("timed 1 1");
    probe.allocate("heap", 500 * MIB).unwrap();
    assert_eq!(probe.allocate("stack", 400 * MIB), None);
    probe.ok("timed 1 1");
    assert!(machine.card(0).used_bytes <= CAP);
}

#[test]
fn counting_a_pool_does_not_ruin_a_capture() {
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("--memory 1Gi").cuda();
    probe.allocate("pool", PIECE).unwrap();
    let [stream, ..] = probe.ok("begin-capture");
    probe.ok("info");
    probe.ok(&format!("end-capture {stream}"));
}
