//! Two model servers share one card. The probe repeats the driver calls of vLLM and NCCL, which do not run here.

use ld_preload_tests::*;

const WEIGHTS: u64 = 3000 * MIB;

/// Starts a server as vLLM does. It loads weights, profiles one step, and fills the rest of `utilisation` with its
/// cache. An error is one of the two checks by which vLLM refuses to start. `meanwhile` runs during the profiling.
fn serve(tenant: &Tenant, utilisation: f64, meanwhile: impl FnOnce()) -> Result<Probe, &'static str> {
    let mut server = tenant.probe(Route::RESOLVER);
    let [nvml_total, ..] = server.ok("nvml-memory 0");
    let mut server = server.with_context();
    server.ok(&format!("nccl-start 3 {}", 32 * MIB));
    let [total, free_at_start, _] = server.ok("info");
    assert_eq!(total, nvml_total);
    let budget = (total as f64 * utilisation) as u64;
    if free_at_start < budget {
        return Err("free memory is below the budget");
    }

    server.ok(&format!("vllm-allocate {WEIGHTS}"));
    let activations = server.allocate("linear", 500 * MIB);
    server.ok("timed 1000 2");
    meanwhile();
    server.free(activations);
    let [_, free, _] = server.ok("info");
    if free >= free_at_start {
        return Err("free memory grew while profiling");
    }
    let cache = budget - (total - free) - 500 * MIB;
    (0..4).for_each(|_| _ = server.ok(&format!("vllm-allocate {}", cache / 4)));
    Ok(server)
}

#[test]
fn two_models_size_themselves_to_their_shares_whatever_the_other_does_meanwhile() {
    let machine = TestMachine::new("--cards 24Gi --host-pids");
    let mut large = serve(&machine.tenant("--memory 14Gi --cores 60"), 0.9, || ()).unwrap();
    let mut small =
        serve(&machine.tenant("--memory 8Gi --cores 40"), 0.9, || _ = large.ok("vllm-sleep")).unwrap();
    large.ok("vllm-wake");

    for (server, cap) in [(&mut large, 14336), (&mut small, 8192)] {
        server.allocate("linear", 500 * MIB).unwrap();
        let held = machine.process(server).memory_bytes / MIB;
        assert!(held.abs_diff(cap * 9 / 10) <= 8 && server.stderr().is_empty(), "{held} of {cap}");
    }
}

#[test]
fn sleep_gives_the_memory_back_and_a_wake_without_room_can_be_tried_again() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 8Gi");
    let mut first = serve(&tenant, 0.85, || ()).unwrap();
    let awake = machine.process(&first).memory_bytes;
    first.ok("vllm-sleep");
    // What is left is the context, NCCL's buffer and a page of code.
    assert_eq!([machine.card(0).used_bytes, tenant.charged_bytes(0)], [334 * MIB; 2]);

    let mut second = serve(&tenant, 0.85, || ()).unwrap();
    assert_eq!(first.status("vllm-wake"), OUT_OF_MEMORY);
    second.ok("vllm-sleep");
    first.ok("vllm-wake");
    assert_eq!(machine.process(&first).memory_bytes, awake);
    assert!(machine.card(0).peak_used_bytes <= 8192 * MIB);
}

#[test]
fn vllms_default_utilisation_is_too_high_where_the_context_takes_over_a_tenth_of_the_share() {
    let machine = TestMachine::new("--context 600Mi");
    assert_eq!(
        serve(&machine.tenant("--memory 5Gi"), 0.9, || ()).err(),
        Some("free memory is below the budget")
    );
    assert!(serve(&machine.tenant("--memory 5Gi"), 0.85, || ()).is_ok());
}
