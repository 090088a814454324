//! The memory cap for plain allocations and contexts, checked against the simulated card's own figures.
//!
//! A simulated context takes 300 MiB, so a share of 1 GiB has 724 MiB left for allocations.

use ld_preload_tests::*;

/// Returns the probe's command for an allocation of this size.
fn allocation(mib: u64) -> String {
    format!("alloc {}", mib * MIB)
}

#[test]
fn every_route_is_refused_past_the_cap_and_carries_on() {
    let machine = TestMachine::new("");
    for route in Route::ALL {
        let mut probe = machine.tenant("--memory 1Gi").probe(route).with_context();
        assert_eq!(probe.status(&allocation(2048)), OUT_OF_MEMORY, "{route:?}");

        let [address, ..] = probe.ok(&allocation(724));
        assert_eq!(probe.status("alloc 1"), OUT_OF_MEMORY, "{route:?}");
        probe.ok(&format!("free {address}"));
        probe.ok(&allocation(724));
        assert_eq!(machine.process(&probe).peak_memory_bytes, 1024 * MIB, "{route:?}");
    }
}

#[test]
fn every_kind_of_context_counts_through_every_route() {
    let machine = TestMachine::new("");
    for route in Route::ALL {
        for kind in ["context", "context-v3", "context-v4", "primary-context"] {
            let mut probe = machine.tenant("--memory 500Mi").probe(route).with_context();
            assert_eq!(probe.status(&format!("{kind} 0")), OUT_OF_MEMORY, "{route:?} {kind}");
            assert_eq!(machine.process(&probe).peak_memory_bytes, 300 * MIB, "{route:?} {kind}");
        }
    }
}

#[test]
fn a_first_context_that_does_not_fit_is_undone_and_explained() {
    let machine = TestMachine::new("");
    for kind in ["context", "primary-context"] {
        let mut probe = machine.tenant("--memory 200Mi").probe(Route::DLSYM);
        probe.ok("init");
        assert_eq!(probe.status(&format!("{kind} 0")), OUT_OF_MEMORY);
        assert_eq!(machine.card(0).used_bytes, 0);
        assert!(probe.stderr().contains("a context of 300 MiB, with 0 MiB in use of a 200 MiB share"));
    }
}

#[test]
fn the_end_of_a_context_returns_all_that_it_held() {
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("--memory 1Gi").probe(Route::RESOLVER);
    probe.ok("init");
    let primary = "primary-context 0";
    for (begin, end) in [
        ("context 0", "destroy"),
        ("context 0", "detach"),
        (primary, "release 0"),
        (primary, "reset 0"),
        // This last round only checks that the reset returned everything.
        (primary, "pid"),
    ] {
        probe.ok(begin);
        for kind in ["module", "launched", "array", "mipmap", "managed", "stack"] {
            probe.allocate(kind, 10 * MIB).unwrap();
        }
        probe.ok("fill");
        assert_eq!(machine.process(&probe).memory_bytes, 1024 * MIB, "before {end}");
        probe.ok(end);
    }
}

#[test]
fn a_primary_context_counts_until_its_last_release() {
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("--memory 400Mi").probe(Route::RESOLVER);
    for command in ["init", "primary-context 0", "primary-context 0", "release 0", "fill"] {
        probe.ok(command);
    }
    assert_eq!(machine.process(&probe).memory_bytes, 400 * MIB);
}

#[test]
fn the_32_bit_allocator_is_capped_too() {
    let machine = TestMachine::new("");
    assert_eq!(
        machine.tenant("--memory 1Gi").cuda().status(&format!("alloc-v1 {}", 2048 * MIB)),
        OUT_OF_MEMORY
    );
}

#[test]
fn page_rounding_counts_and_small_allocations_can_use_the_whole_share() {
    let machine = TestMachine::new("");
    for size in [4096, 600 << 10, MIB, MIB + 1, 3 * MIB] {
        let mut probe = machine.tenant("--memory 340Mi").cuda();
        probe.ok(&format!("fill {size} {size}"));
        assert_eq!(machine.process(&probe).peak_memory_bytes, 340 * MIB, "{size}");
    }
}

#[test]
fn impossible_requests_get_the_drivers_own_answer_and_cost_nothing() {
    let machine = TestMachine::new("");
    let answers = |flags| {
        let mut probe = machine.tenant(flags).probe(Route::DLSYM);
        let huge = format!("alloc {}", u64::MAX);
        [
            "alloc 1",
            "context 0",
            "init",
            "alloc 1",
            "context 7",
            "context 99",
            "context 0",
            "alloc 0",
            &huge,
            "free 64",
            &allocation(724),
        ]
        .map(|command| probe.status(command))
    };
    assert_eq!(answers("--memory 1Gi"), answers(""));
}

#[test]
fn each_card_has_its_own_cap_whatever_its_ordinal() {
    let machine = TestMachine::new("--cards 4Gi,16Gi");
    let tenant = machine.tenant("--memory 25%");
    let uuid = machine.card(1).uuid;
    let mut probes =
        ["0", "1", "1,0", &uuid].map(|visible| tenant.with("CUDA_VISIBLE_DEVICES", visible).cuda());
    probes.iter_mut().for_each(|probe| assert_eq!(probe.status("fill"), 0));
    assert_eq!([0, 1].map(|card| machine.card(card).used_bytes / MIB), [1024, 4096]);
}

#[test]
fn an_allocation_is_charged_to_the_card_behind_its_ordinal() {
    let machine = TestMachine::new("--cards 4Gi,16Gi");
    let tenant = machine.tenant("--memory 25%");
    for visible in ["1", "1,0", &machine.card(1).uuid] {
        let mut probe = tenant.with("CUDA_VISIBLE_DEVICES", visible).cuda();
        probe.ok(&allocation(2048));
        assert_eq!([tenant.charged_bytes(0), tenant.charged_bytes(1)], [0, 2348 * MIB], "{visible}");
        assert_eq!(probe.status(&allocation(3072)), OUT_OF_MEMORY, "{visible}");
    }
}

#[test]
fn a_flood_of_refusals_logs_one_line_with_the_request_the_use_and_the_cap() {
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("--memory 1Gi").cuda();
    (0..100).for_each(|_| assert_eq!(probe.status(&allocation(800)), OUT_OF_MEMORY));
    assert_eq!(
        probe.stderr(),
        "aliquot: out of memory: refused an allocation of 800 MiB, with 300 MiB in use of a 1024 MiB share\n"
    );
}

#[test]
fn whichever_call_comes_first_is_answered_as_the_driver_answers_it() {
    let machine = TestMachine::new("");
    for route in Route::ALL {
        for first in ["driver-version", "total 0", "info", "alloc 1", "allocate-async 1", "nvml-utilisation"]
        {
            let mut probes = ["", "--memory 1Gi"].map(|flags| machine.tenant(flags).probe(route));
            let [bare, limited] = probes.each_mut().map(|probe| probe.status(first));
            assert_eq!(bare, limited, "{route:?} {first}");
            let [_, limited] = probes;
            assert_eq!(limited.with_context().status(&allocation(2048)), OUT_OF_MEMORY, "{route:?} {first}");
        }
    }
}

#[test]
fn an_allocation_that_a_full_card_refuses_is_not_charged() {
    let machine = TestMachine::new("--cards 2Gi");
    let (mut probe, mut neighbour) = (machine.tenant("--memory 1Gi").cuda(), machine.tenant("").cuda());
    neighbour.ok("fill");
    assert_eq!(probe.status(&allocation(724)), OUT_OF_MEMORY);
    drop(neighbour);
    probe.ok(&allocation(724));
}

#[test]
fn the_cap_holds_on_a_driver_with_fewer_functions() {
    for missing in [
        "nvmlInit_v2,nvmlInitWithFlags",
        "nvmlDeviceGetHandleByUUID,nvmlDeviceGetMemoryInfo_v2,nvmlDeviceGetComputeRunningProcesses_v2",
        "nvmlDeviceGetComputeRunningProcesses_v3,nvmlDeviceGetComputeRunningProcesses_v2,\
         nvmlDeviceGetComputeRunningProcesses",
        "cuDeviceGetUuid_v2,cuDevicePrimaryCtxGetState,cuDeviceTotalMem_v2,cuCtxGetCurrent",
        "cuDeviceGetUuid_v2,cuDeviceGetUuid,cuCtxGetCurrent,cuCtxGetDevice",
        "nvmlDeviceGetUUID,nvmlDeviceGetHandleByUUID",
    ] {
        let machine = TestMachine::new(&format!("--unsupported {missing}"));
        let mut probe = machine.tenant("--memory 1Gi").probe(Route::DLSYM);
        for command in ["init", "primary-context 0", "fill", "release 0", "context 0", "fill"] {
            probe.ok(command);
        }
        let held = machine.process(&probe).memory_bytes / MIB;
        assert!((800..=1024).contains(&held), "without {missing}: {held}");
    }
}
