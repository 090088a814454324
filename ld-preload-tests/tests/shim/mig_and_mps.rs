//! The memory cap inside a Multi-Instance GPU (MIG) instance and under the Multi-Process Service (MPS), as the
//! simulator imitates them.

use ld_preload_tests::*;

#[test]
fn the_cap_holds_with_contexts_and_code_counted_and_neighbours_left_out() {
    for flags in ["--mig", "--mig --host-pids", "--mps", "--mps --host-pids"] {
        let machine = TestMachine::new(&format!("--cards 8Gi {flags}"));
        let tenant = machine.tenant("--memory 25%");
        let (mut first, mut neighbour, mut second) =
            (tenant.cuda(), machine.tenant("").cuda(), tenant.cuda());
        neighbour.allocate("linear", 1000 * MIB).unwrap();
        first.allocate("module", 100 * MIB).unwrap();
        second.ok("fill");

        let held = [&first, &second].map(|probe| machine.process(probe).memory_bytes / MIB);
        assert_eq!((held, first.ok("info")), ([400, 1648], [2048 * MIB, 0, 0]), "{flags}");
        assert_eq!(first.stderr(), "", "{flags}");
    }
}

#[test]
fn an_mps_client_that_nvml_does_not_list_is_never_taken_for_the_server() {
    let machine = TestMachine::new("--mps --unsupported nvmlDeviceGetMPSComputeRunningProcesses_v2");
    let mut probe = machine.tenant("--memory 1Gi").cuda();
    probe.allocate("module", 100 * MIB).unwrap();
    probe.ok("fill");
    assert_eq!(machine.card(0).used_bytes, 1024 * MIB);
    assert!(probe.stderr().contains("NVML has no figure for this process"), "{}", probe.stderr());
}

#[test]
fn a_policy_that_lists_the_parent_card_denies_its_instance_and_says_so() {
    let machine = TestMachine::new("--mig");
    let (policy, card) = (machine.scratch().join("policy.json"), aliquot_simulator::CardIdentity(0));
    for (uuid, status) in [(card.uuid_text(), NOT_PERMITTED), (card.instance_uuid_text(), 0)] {
        std::fs::write(&policy, format!(r#"{{"version":1,"cards":{{"{uuid}":"1Gi"}}}}"#)).unwrap();
        let mut probe = machine
            .tenant("--cores 100")
            .with("ALIQUOT_POLICY", policy.to_str().unwrap())
            .probe(Route::DLSYM);
        probe.ok("init");
        assert_eq!(
            (probe.status("context 0"), probe.stderr().contains("not among the cards")),
            (status, status != 0)
        );
    }
}
