//! What a tenant sees of the card.

use ld_preload_tests::*;

#[test]
fn cuda_and_nvml_report_the_share_as_the_card() {
    let machine = TestMachine::new("");
    let mut neighbour = machine.tenant("").cuda();
    neighbour.ok(&format!("alloc {}", 1000 * MIB));
    for route in Route::ALL {
        let tenant = machine.tenant("--memory 25%");
        let mut probe = tenant.probe(route).with_context();
        probe.ok(&format!("alloc {}", 100 * MIB));

        let total_free_used = [4096, 4096 - 400, 400].map(|mib| mib * MIB);
        assert_eq!(probe.ok("total 0")[0], total_free_used[0], "{route:?}");
        assert_eq!(probe.ok("info")[..2], total_free_used[..2], "{route:?}");
        let mut onlooker = tenant.probe(route);
        assert_eq!(onlooker.ok("nvml-memory"), total_free_used);
        assert_eq!(onlooker.ok("nvml-memory-v2"), total_free_used);
    }
}

#[test]
fn free_memory_is_never_more_than_the_card_has() {
    let machine = TestMachine::new("");
    let (mut probe, mut neighbour) = (machine.tenant("--memory 8Gi").cuda(), machine.tenant("").cuda());
    neighbour.ok(&format!("alloc {}", 15_000 * MIB));
    let really_free = neighbour.ok("info")[1];
    assert_eq!((probe.ok("info")[1], probe.ok("nvml-memory")[1]), (really_free, really_free));
}

#[test]
fn only_the_tenants_living_processes_are_listed_under_their_own_pids() {
    for flags in ["", "--host-pids"] {
        let machine = TestMachine::new(flags);
        let tenant = machine.tenant("--memory 2Gi");
        let (_neighbour, dead, mut probe) =
            (machine.tenant("--memory 2Gi").cuda(), tenant.cuda(), tenant.cuda());
        probe.ok(&format!("alloc {}", 100 * MIB));
        drop(dead);
        for list in ["nvml-processes", "nvml-details", "nvml-accounting"] {
            assert_eq!(
                tenant.probe(Route::DLSYM).ok(list),
                [1, probe.pid().into(), 400 * MIB],
                "{list} {flags}"
            );
        }
    }
}

#[test]
fn utilisation_leaves_the_neighbours_out() {
    let _lock = lock_timed_tests();
    // The probe asks from timestamp 0, whose average would take in the time before the work began.
    let machine = TestMachine::new("--host-pids --latest-samples");
    let (mut idle, mut neighbour) =
        (machine.tenant("--memory 2Gi").cuda(), machine.tenant("--memory 2Gi").cuda());
    neighbour.ok("spin-kernel 10000 0");
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert_eq!((idle.ok("nvml-utilisation")[0], neighbour.ok("nvml-utilisation")[0]), (0, 100));
    const NOT_FOUND: u64 = 6;
    assert_eq!(
        (idle.status("nvml-samples"), neighbour.ok("nvml-samples")),
        (NOT_FOUND, [1, neighbour.pid().into(), 100])
    );
}

#[test]
fn the_view_holds_where_either_library_has_no_uuids() {
    for missing in ["cuDeviceGetUuid,cuDeviceGetUuid_v2", "nvmlDeviceGetUUID,nvmlDeviceGetHandleByUUID"] {
        let machine = TestMachine::new(&format!("--cards 16Gi,16Gi --unsupported {missing}"));
        let mut probe = machine.tenant("--memory 1Gi").cuda();
        assert_eq!(
            [0, 1].map(|card| probe.ok(&format!("nvml-memory {card}"))[2]),
            [300 * MIB, 0],
            "{missing}"
        );
    }
}

#[test]
fn a_tenant_whose_launches_are_priced_sees_its_own_time_whatever_the_samples_say() {
    ["--no-process-samples", ""].into_iter().for_each(assert_own_time_is_seen);
}

fn assert_own_time_is_seen(flags: &str) {
    let _lock = lock_timed_tests();
    let machine = TestMachine::new(flags);
    let (tenant, other) = (machine.tenant("--cores 20"), machine.tenant("--cores 60"));
    let mut probes = [tenant.cuda(), other.cuda()];
    probes.iter_mut().for_each(|probe| _ = probe.ok("spin-kernel 1000 1"));
    std::thread::sleep(std::time::Duration::from_secs(1));
    let mut seen = [(); 5].map(|()| tenant.probe(Route::DLSYM).ok("nvml-utilisation")[0]);
    seen.sort_unstable();
    assert!((10..=30).contains(&seen[2]), "{seen:?} {flags}");
}
