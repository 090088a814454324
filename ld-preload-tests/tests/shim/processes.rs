//! All the processes of a tenant share one memory cap, however they race, hang, fork or die.

use std::thread::sleep;
use std::time::Duration;

use ld_preload_tests::*;

/// Runs each command in all the probes at the same time. Every one must succeed.
fn together(probes: &mut [Probe], commands: &[&str]) {
    for command in commands {
        probes.iter_mut().for_each(|probe| probe.send(command));
        probes
            .iter_mut()
            .for_each(|probe| assert_eq!(probe.receive()[0], 0, "{command}: {}", probe.stderr()));
    }
}

#[test]
fn processes_that_start_and_fill_together_never_overshoot() {
    let machine = TestMachine::new("--host-pids");
    let tenant = machine.tenant("--memory 4Gi");
    let mut probes = Vec::from_iter((0..8).map(|_| tenant.probe(Route::RESOLVER)));
    together(&mut probes, &["init", "context 0", &format!("fill {}", 8 * MIB)]);
    assert_eq!([machine.card(0).used_bytes, machine.card(0).peak_used_bytes], [4096 * MIB; 2]);
}

#[test]
fn of_processes_that_race_for_the_last_free_memory_only_one_gets_it() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 2Gi");
    let mut probes = [(); 4].map(|()| tenant.cuda());
    probes.iter_mut().for_each(|probe| probe.send(&format!("churn {}", 600 * MIB)));
    // Four contexts take 1200 MiB, which leaves enough for one allocation at a time.
    eventually("one has allocated", || machine.card(0).peak_used_bytes >= 1800 * MIB);
    sleep(Duration::from_secs(1));
    assert_eq!(machine.card(0).peak_used_bytes, 1800 * MIB);
}

#[test]
fn when_first_contexts_race_exactly_those_that_fit_are_kept() {
    let machine = TestMachine::new("--context-ms 100");
    let tenant = machine.tenant("--memory 1Gi");
    let mut probes = [(); 6].map(|()| tenant.probe(Route::DLSYM));
    together(&mut probes, &["init"]);
    probes.iter_mut().for_each(|probe| probe.send("context 0"));
    let admitted = probes.iter_mut().map(Probe::receive).filter(|answer| answer[0] == 0).count();
    assert_eq!((admitted, machine.card(0).used_bytes), (3, 900 * MIB));
}

#[test]
fn two_contexts_and_tsurvivor_blocks_stay_within_the_cap_and_match_the_view() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 1Gi");
    let mut probes = [tenant.cuda(), tenant.cuda()];
    probes.iter_mut().for_each(|probe| _ = probe.fill_with("block", 2 * MIB));
    assert_eq!([machine.card(0).peak_used_bytes, tenant.charged_bytes(0)], [1024 * MIB; 2]);
}

#[test]
fn a_process_that_hangs_in_the_driver_holds_nobody_up_and_its_bytes_come_back() {
    for function in ["cuInit", "cuCtxCreate_v2", "cuMemAlloc_v2", "cuMemFree_v2"] {
        let machine = TestMachine::new("--context 20Mi");
        let tenant = machine.tenant("--memory 1Gi");
        let mut stuck = tenant.with("SIMULATED_GPU_HANG", function).probe(Route::DLSYM);
        ["init", "context 0", &format!("churn {}", 500 * MIB)].iter().for_each(|command| stuck.send(command));
        eventually("the process hangs", || stuck.stderr().contains("hanging"));

        let mut others = Vec::from_iter((0..16).map(|_| tenant.probe(Route::RESOLVER)));
        together(&mut others, &["init", "context 0"]);
        drop(stuck);
        assert!(others[0].allocate("linear", (1024 - 16 * 20) * MIB).is_some(), "{function}");
        assert_eq!(machine.card(0).peak_used_bytes, 1024 * MIB, "{function}");
    }
}

#[test]
fn after_a_kill_at_any_point_the_very_next_allocation_has_the_bytes() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 2Gi");
    let mut survivor = tenant.cuda();
    for round in 0..150 {
        let mut victim = tenant.probe(Route::DLSYM);
        ["init", "context 0", &format!("churn {}", 500 * MIB)]
            .iter()
            .for_each(|command| victim.send(command));
        // Each round kills the process a little later in its life.
        sleep(Duration::from_micros(round * 40));
        drop(victim);
        let all = survivor.allocate("linear", 1748 * MIB);
        assert!(all.is_some(), "round {round}");
        survivor.free(all);
    }
}

#[test]
fn a_process_keeps_its_bytes_through_fork_and_closed_files_and_loses_them_at_exec() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 2Gi");
    let (mut holder, mut sibling) = (tenant.cuda(), tenant.cuda());
    for command in ["fill", "fork 0", "close-files"] {
        holder.ok(command);
        assert_eq!(sibling.status("alloc 1"), OUT_OF_MEMORY, "{command}");
    }
    holder.ok("exec");
    assert!(sibling.allocate("linear", 1748 * MIB).is_some());
}

#[test]
fn a_killed_process_returns_its_memory_if_its_child_has_closed_the_drivers_files() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 2Gi");
    let (mut victim, mut survivor) = (tenant.cuda(), tenant.cuda());
    victim.ok("fill");
    victim.ok("fork 30 1");
    assert_eq!(survivor.status("alloc 1"), OUT_OF_MEMORY);

    drop(victim);

    assert!(survivor.allocate("linear", 1748 * MIB).is_some());
}

#[test]
fn what_a_child_keeps_on_the_card_is_charged_until_it_ends() {
    for flags in ["", "--host-pids"] {
        let machine = TestMachine::new(flags);
        let tenant = machine.tenant("--memory 2Gi");
        let (mut victim, mut sibling) = (tenant.cuda(), tenant.cuda());
        victim.allocate("linear", 1000 * MIB).unwrap();
        let [child, ..] = victim.ok("fork 30");
        drop(victim);

        let mut successor = tenant.cuda();
        sibling.ok("fill");
        successor.ok("fill");
        assert_eq!([machine.card(0).peak_used_bytes, tenant.charged_bytes(0)], [2048 * MIB; 2], "{flags}");

        stdout_of(std::process::Command::new("sh").args(["-c", &format!("kill {child}")]));
        eventually("the card has freed the child's memory", || machine.card(0).used_bytes == 748 * MIB);
        assert!(successor.allocate("linear", 1300 * MIB).is_some(), "{flags}");
    }
}

#[test]
fn what_a_child_keeps_after_an_exec_is_charged_once() {
    let machine = TestMachine::new("--host-pids");
    let tenant = machine.tenant("--memory 2Gi");
    let mut probe = tenant.cuda();
    for command in ["fork 30", "exec", "init", "context 0", "fill"] {
        probe.ok(command);
    }
    assert_eq!([machine.card(0).peak_used_bytes, tenant.charged_bytes(0)], [2048 * MIB; 2]);
}

#[test]
#[ignore = "needs root, to become another user and to make PID namespaces"]
fn other_users_and_processes_with_one_pid_share_the_cap() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 2Gi");
    let start = |user| {
        let mut command = tenant.command("unshare");
        let mut probe =
            Probe::start(command.args(["--pid", "--kill-child"]).arg(probe_program(Route::DLSYM)));
        probe.ok(&format!("become {user}"));
        assert_eq!(probe.ok("pid")[0], 1);
        probe.with_context()
    };
    let (mut first, mut second) = (start(1234), start(4321));
    first.ok("fill");
    assert_eq!((second.status("alloc 1"), machine.card(0).used_bytes), (OUT_OF_MEMORY, 2048 * MIB));

    first.ok("exec");
    let _successor = start(1234);
    assert!(second.allocate("linear", 1448 * MIB).is_some());
}

#[test]
fn both_limits_hold_with_host_pids_while_other_processes_keep_starting() {
    let machine = TestMachine::new("--host-pids --cards 16Gi,16Gi --context-ms 20");
    let (tenant, outside) = (machine.tenant("--memory 5800Mi --cores 30"), machine.tenant(""));
    let mut probes = [tenant.probe(Route::DLSYM), tenant.probe(Route::DLSYM)];
    std::thread::scope(|scope| {
        let starting = scope.spawn(|| {
            for (card, probe) in probes.iter_mut().enumerate() {
                together(std::slice::from_mut(probe), &["init", &format!("context {card}")]);
                assert!(probe.allocate("linear", 4096 * MIB).is_some());
                probe.ok("spin-kernel 2000 5");
            }
        });
        while !starting.is_finished() {
            drop(outside.cuda());
        }
    });
    assert_eq!([tenant.charged_bytes(0), tenant.charged_bytes(1)], [4398 * MIB; 2]);
    assert_shares(
        &machine,
        &probes.each_ref().map(|probe| ("a process on its own card", vec![probe.pid()], 30.0)),
    );
}

#[test]
fn three_hundred_processes_start_together_and_the_shim_makes_no_context() {
    let machine = TestMachine::new("--context-ms 300");
    let tenants = Vec::from_iter((0..60).map(|_| machine.tenant("--memory 1Gi --cores 10")));
    let mut probes =
        Vec::from_iter(tenants.iter().flat_map(|tenant| [(); 5].map(|()| tenant.probe(Route::RESOLVER))));
    together(&mut probes, &["init", "total 0", "nvml-memory"]);
    assert_eq!(machine.card(0).peak_used_bytes, 0);
}
