//! The shim obeys the environment variables of HAMi-core, the limiter that many users move from.

use ld_preload_tests::*;

/// Preloads the shim as HAMi-core would be preloaded, with no policy and no ledger.
fn hami_tenant(machine: &TestMachine, cache: &str) -> Tenant {
    let cache = machine.scratch().join(cache);
    let preloaded =
        machine.tenant("").with("LD_PRELOAD", machine.tenant("--cores 30").variable("LD_PRELOAD"));
    preloaded.with("CUDA_DEVICE_MEMORY_SHARED_CACHE", cache.to_str().unwrap())
}

#[test]
fn with_no_policy_the_processes_that_share_a_cache_file_are_one_tenant() {
    let machine = TestMachine::new("");
    let tenant = |cache| hami_tenant(&machine, cache).with("CUDA_DEVICE_MEMORY_LIMIT", "1000m");
    let mut probes = ["one", "one", "other"].map(|cache| tenant(cache).cuda());
    probes.iter_mut().for_each(|probe| _ = probe.ok("fill"));
    assert_eq!(probes.each_ref().map(|probe| machine.process(probe).memory_bytes / MIB), [700, 300, 1000]);
    assert!(!machine.scratch().join("one").exists(), "HAMi's own file was touched");
}

#[test]
fn a_per_card_limit_uses_nvmls_index_and_not_cudas_ordinal() {
    let machine = TestMachine::new("--cards 16Gi,16Gi,16Gi");
    let tenant = hami_tenant(&machine, "cache")
        .with("CUDA_DEVICE_MEMORY_LIMIT_0", "1g")
        .with("CUDA_DEVICE_MEMORY_LIMIT_1", "2g");
    let mut probe = tenant.with("CUDA_VISIBLE_DEVICES", "1,0").cuda();
    probe.ok("fill");
    assert_eq!(machine.card(1).used_bytes, 2048 * MIB);
    assert_eq!([0, 1].map(|card| probe.ok(&format!("total {card}"))[0] / MIB), [2048, 1024]);
    assert_eq!([0, 1, 2].map(|card| probe.ok(&format!("nvml-memory {card}"))[0] / MIB), [1024, 2048, 16384]);
}

#[test]
fn the_variables_only_tighten_a_policy_and_each_ignored_one_gets_one_warning() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 2Gi");
    for (limit, seen) in [("1g", 1024), ("8g", 2048), ("0", 2048)] {
        assert_eq!(tenant.with("CUDA_DEVICE_MEMORY_LIMIT", limit).cuda().ok("total 0")[0], seen * MIB);
    }
    for (name, value) in [
        ("CUDA_DISABLE_CONTROL", "true"),
        ("GPU_CORE_UTILIZATION_POLICY", "DISABLE"),
        ("CUDA_OVERSUBSCRIBE", "true"),
        ("ACTIVE_OOM_KILLER", "1"),
        ("CUDA_TASK_PRIORITY", "0"),
        ("CUDA_DEVICE_MEMORY_SHARED_CACHE", "/nowhere/cache"),
    ] {
        let mut probe = tenant.with(name, value).cuda();
        assert_eq!((probe.ok("total 0")[0], probe.stderr().matches(name).count()), (2048 * MIB, 1), "{name}");
        assert_eq!(tenant.with(name, value).with("LIBCUDA_LOG_LEVEL", "0").cuda().stderr(), "");
    }
    let mut probe = tenant.with("CUDA_DEVICE_MEMORY_LIMIT", "4096").probe(Route::DLSYM);
    assert!(
        probe.status("init") == NOT_PERMITTED && probe.stderr().contains("\"4096m\""),
        "{}",
        probe.stderr()
    );
}

#[test]
fn the_sm_limit_allows_a_burst_only_if_the_utilization_policy_is_default() {
    let machine = TestMachine::new("--cards 16Gi,16Gi");
    let mut probes = [("0", "force"), ("1", "default")].map(|(card, policy)| {
        let tenant =
            hami_tenant(&machine, card).with("CUDA_DEVICE_SM_LIMIT", "30").with("CUDA_VISIBLE_DEVICES", card);
        tenant.with("GPU_CORE_UTILIZATION_POLICY", policy).cuda()
    });
    probes.iter_mut().for_each(|probe| _ = probe.ok("spin-kernel 5000 0"));

    let card_time = CardTime::measure(&machine);
    card_time.assert_share("the policy \"force\"", &[probes[0].pid()], 30.0);
    card_time.assert_share("the policy \"default\"", &[probes[1].pid()], 98.0);
}
