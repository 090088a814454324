//! Inside a tenant, CUDA and NVML show the share as the whole card, and hide the neighbours.

use std::thread::sleep;
use std::time::Duration;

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

        // A quarter of the 128 MiB that the driver reserves is not free either.
        let total_free_used = [4096, 4096 - 32 - 400, 400].map(|mib| mib * MIB);
        assert_eq!(probe.ok("total 0")[0], total_free_used[0], "{route:?}");
        assert_eq!(probe.ok("info")[..2], total_free_used[..2], "{route:?}");
        let mut reader = tenant.probe(route);
        assert_eq!(reader.ok("nvml-memory"), total_free_used);
        assert_eq!(reader.ok("nvml-memory-v2"), total_free_used);
    }
}

#[test]
fn free_memory_stays_as_it_is_while_neighbours_fill_the_other_parts_of_the_card() {
    for (share, tenants) in [("50%", 2), ("25%", 4)] {
        let machine = TestMachine::new("");
        let mut probes =
            Vec::from_iter((0..tenants).map(|_| machine.tenant(&format!("--memory {share}")).cuda()));
        let free =
            |probe: &mut Probe| ["info", "nvml-memory", "nvml-memory-v2"].map(|query| probe.ok(query)[1]);
        let at_first = free(&mut probes[0]);
        for probe in &mut probes {
            assert_eq!(free(probe), [at_first[0]; 3], "{share}");
            assert!(probe.allocate("linear", at_first[0]).is_some(), "{share}");
        }
        assert_eq!(machine.card(0).used_bytes, (16384 - 128) * MIB);
    }
}

#[test]
fn where_nvml_has_no_memory_figures_a_share_is_taken_of_cudas_total() {
    const NOT_SUPPORTED: u64 = 3;
    let machine = TestMachine::new("--unsupported nvmlDeviceGetMemoryInfo,nvmlDeviceGetMemoryInfo_v2");
    let mut probe = machine.tenant("--memory 25%").cuda();
    assert_eq!(probe.ok("info")[..2], [4064 * MIB, 3764 * MIB]);
    assert_eq!((probe.status("nvml-memory"), probe.stderr()), (NOT_SUPPORTED, String::new()));
    probe.ok("fill");
    assert_eq!([machine.card(0).used_bytes, probe.ok("nvml-processes")[2]], [4064 * MIB; 2]);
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
fn only_the_tenants_live_processes_are_listed_under_their_own_pids() {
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
    // The probe asks for all samples since timestamp 0. Their average would include the time before the work began.
    let machine = TestMachine::new("--host-pids --latest-samples");
    let (mut idle, mut neighbour) =
        (machine.tenant("--memory 2Gi").cuda(), machine.tenant("--memory 2Gi").cuda());
    neighbour.ok("spin-kernel 10000 0");
    eventually("NVML shows the card as busy", || neighbour.ok("nvml-utilisation")[0] == 100);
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
fn a_tenant_with_a_cores_share_sees_its_own_time_where_a_sample_names_one_process() {
    assert_own_time_is_seen("");
}

#[test]
fn a_tenant_with_a_cores_share_sees_its_own_time_where_there_are_no_samples() {
    assert_own_time_is_seen("--no-process-samples");
}

fn assert_own_time_is_seen(flags: &str) {
    let machine = TestMachine::new(flags);
    let tenant = machine.tenant("--cores 20");
    let (mut probe, mut neighbour) = (tenant.cuda(), machine.tenant("--cores 60").cuda());
    probe.ok("spin-kernel 1000 0");
    neighbour.ok("spin-kernel 1000 0");

    // A process that asks only once, as `nvidia-smi` does, is shown a fifth of a second. That figure is coarse.
    eventually("a new process sees about the share", || {
        (10..=30).contains(&tenant.probe(Route::DLSYM).ok("nvml-utilisation")[0])
    });

    // A process that asks again is shown the time since its last question.
    let mut reader = tenant.probe(Route::DLSYM);
    reader.ok("nvml-utilisation");
    let card_time = CardTime::during(&machine, || sleep(Duration::from_secs(3)));
    let (seen, received) = (reader.ok("nvml-utilisation")[0] as f64, card_time.percent(&[probe.pid()]));
    assert!((seen - received).abs() <= SHARE_MARGIN, "the tenant saw {seen}%, and received {received:.1}%");
}
