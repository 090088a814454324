//! The cap counts every kind of memory in `programs/memory_kinds.h`. A simulated context takes 300 MiB.

use std::time::Duration;

use ld_preload_tests::*;

const CAP: u64 = 1024 * MIB;
const PIECE: u64 = 64 * MIB;

/// The kinds whose size the shim knows before the call. The card never holds more of them than the cap.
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
/// The kinds whose size only the driver knows. The shim undoes a call that went over the cap, so the card may hold
/// one allocation too many for a moment.
pub const MEASURED_AFTERWARDS: [&str; 8] =
    ["array", "array-3d", "mipmap", "module", "library", "queried", "stack", "green"];

/// Fills a share with one kind of memory, frees that, and checks that plain memory can then fill the share exactly.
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
    let most = if MEASURED_AFTERWARDS.contains(&kind) { CAP + PIECE } else { CAP };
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
        RESERVED_FIRST
            .iter()
            .chain(&MEASURED_AFTERWARDS)
            .for_each(|kind| assert_capped("--host-pids", route, kind));
    }
}

#[test]
fn every_kind_is_capped_without_nvml() {
    for kind in RESERVED_FIRST.iter().chain(&MEASURED_AFTERWARDS).filter(|kind| **kind != "exported") {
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
fn memory_that_a_pool_releases_at_a_wait_is_free_for_a_sibling() {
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
fn a_pools_first_growth_is_undone_if_it_does_not_fit() {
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
    // Location type 2 is the host, and type 3 is one of its NUMA nodes.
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
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("--memory 1Gi").cuda();
    probe.ok(&format!("free-behind-kernel {} 100000", 512 * MIB));
    assert!(probe.allocate("linear", 512 * MIB).is_some());
    assert!(machine.card(0).peak_used_bytes <= CAP);
}

#[test]
fn an_allocation_does_not_hang_on_a_free_that_is_queued_behind_an_unfinished_collective() {
    for flags in ["", "--unsupported cuEventCreate"] {
        let machine = TestMachine::new(flags);
        let mut probe = machine.tenant("--memory 1Gi").cuda();
        probe.ok(&format!("free-behind-kernel {} 0", 512 * MIB));
        let mut clock = ProgressClock::start(&[probe.pid()]);
        assert_eq!(probe.allocate("linear", 512 * MIB), None, "{flags}");
        assert!(clock.elapsed() < Duration::from_secs(2), "{flags}");

        // A peer joins the collective, which lets the queued free complete.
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
fn code_is_counted_even_where_nvml_leaves_managed_memory_out() {
    let machine = TestMachine::new("--managed-unlisted");
    let mut probe = machine.tenant("--memory 1Gi").cuda();
    probe.allocate("managed", 400 * MIB);
    assert_eq!(probe.fill_with("module", PIECE).len(), 5);
}

#[test]
fn memory_that_the_driver_takes_for_a_launch_is_counted_at_once_and_exceeds_the_cap_only_once() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 1Gi");
    let mut probe = tenant.cuda();
    probe.ok("large-stack-kernel 2048");
    assert_eq!([tenant.charged_bytes(0), machine.card(0).used_bytes], [518 * MIB; 2]);

    let tokens = probe.fill_with("launched", PIECE);
    assert_eq!(machine.card(0).peak_used_bytes, 518 * MIB + 8 * PIECE);
    assert!(probe.stderr().contains("the driver took 64 MiB for a launch"), "{}", probe.stderr());
    assert_eq!(probe.status("alloc 1"), OUT_OF_MEMORY);

    probe.free(tokens);
    assert!(probe.allocate("launched", PIECE).is_some());
}

#[test]
fn a_heap_counts_as_soon_as_its_limit_is_set() {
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
fn a_green_context_is_charged_with_the_primary_context_and_frees_both_when_destroyed() {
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
fn idle_pools_are_trimmed_for_memory_whose_size_only_the_driver_knows() {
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
fn the_stack_cannot_grow_into_a_heap_that_the_driver_has_yet_to_allocate() {
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("--memory 1Gi").cuda();
    probe.ok("timed 1 1");
    probe.allocate("heap", 500 * MIB).unwrap();
    assert_eq!(probe.allocate("stack", 400 * MIB), None);
    probe.ok("timed 1 1");
    assert!(machine.card(0).used_bytes <= CAP);
}

#[test]
fn counting_a_pool_does_not_invalidate_a_capture() {
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("--memory 1Gi").cuda();
    probe.allocate("pool", PIECE).unwrap();
    let [stream, ..] = probe.ok("begin-capture");
    probe.ok("info");
    probe.ok(&format!("end-capture {stream}"));
}
