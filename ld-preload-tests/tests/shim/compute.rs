//! The compute share, judged by the card's own books. `spin-HOW MICROSECONDS N` waits after every N launches.

use std::thread::sleep;
use std::time::Duration;

use ld_preload_tests::*;

/// Runs each case at 30 cores, alone on a card of its own.
fn assert_each_gets_30_alone(flags: &str, cases: &[(Route, &str)]) {
    let _lock = lock_timed_tests();
    let machine = TestMachine::new(&format!("{flags} --cards {}", vec!["16Gi"; cases.len()].join(",")));
    let start = |(card, (route, work)): (usize, &(Route, &str))| {
        let mut probe = machine.tenant("--cores 30").probe(*route);
        for command in ["init", &format!("context {card}"), work] {
            probe.ok(command);
        }
        (format!("{route:?} {work}"), probe)
    };
    let probes: Vec<_> = cases.iter().enumerate().map(start).collect();
    assert_shares(
        &machine,
        &probes.iter().map(|(name, probe)| (name.as_str(), vec![probe.pid()], 30.0)).collect::<Vec<_>>(),
    );
}

#[test]
fn launches_are_paced_through_every_route() {
    assert_each_gets_30_alone("", &Route::ALL.map(|route| (route, "spin-kernel 2000 5")));
}

#[test]
fn every_way_of_launching_is_paced() {
    let work = [
        "spin-ex 2000 5",
        "spin-cooperative 2000 5",
        "spin-per-thread 2000 5",
        "spin-multi-device 2000 5",
        "spin-graph 500 0",
        "spin-two-streams 2000 4",
        "spin-no-context 2000 0",
    ];
    assert_each_gets_30_alone("", &work.map(|work| (Route::RESOLVER, work)));
}

const KERNEL_LENGTHS: [(Route, &str); 4] = [
    (Route::RESOLVER, "spin-kernel 50 0"),
    (Route::RESOLVER, "spin-kernel 1000 1"),
    (Route::RESOLVER, "spin-kernel 50000 0"),
    (Route::RESOLVER, "spin-kernel 50000 1"),
];

#[test]
fn the_share_is_the_same_for_short_and_long_kernels() {
    assert_each_gets_30_alone("--host-pids", &KERNEL_LENGTHS);
}

#[test]
fn the_share_holds_without_per_process_samples() {
    assert_each_gets_30_alone("--no-process-samples --unsupported cuEventElapsedTime", &KERNEL_LENGTHS);
}

#[test]
fn the_share_holds_where_nvml_averages_its_samples() {
    assert_each_gets_30_alone(
        "--averaged-samples --sample-period-ms 80",
        &[(Route::RESOLVER, "spin-kernel 100000 1"), KERNEL_LENGTHS[1]],
    );
}

#[test]
fn a_capture_that_dies_with_its_context_does_not_stop_the_timing() {
    let _lock = lock_timed_tests();
    let machine = TestMachine::new("--no-process-samples --unsupported cuEventElapsedTime_v2");
    let mut probe = machine.tenant("--cores 30").cuda();
    for command in ["begin-capture", "destroy", "context 0", "spin-kernel 2000 5"] {
        probe.ok(command);
    }
    assert_shares(&machine, &[("after the capture", vec![probe.pid()], 30.0)]);
}

#[test]
fn two_tenants_with_unlike_kernels_each_get_their_share() {
    let _lock = lock_timed_tests();
    let machine = TestMachine::new("--host-pids");
    let (mut small, mut large) = (machine.tenant("--cores 20").cuda(), machine.tenant("--cores 65").cuda());
    small.ok("spin-kernel 20000 1");
    large.ok("spin-kernel 100 0");
    assert_shares(&machine, &[("small", vec![small.pid()], 20.0), ("large", vec![large.pid()], 65.0)]);
}

#[test]
fn a_tenants_processes_share_one_allowance() {
    let _lock = lock_timed_tests();
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--cores 30");
    let mut probes = [tenant.cuda(), tenant.cuda()];
    probes.iter_mut().for_each(|probe| assert_eq!(probe.status("spin-kernel 1000 5"), 0));
    assert_shares(&machine, &[("both", probes.iter().map(Probe::pid).collect(), 30.0)]);
}

#[test]
fn capture_is_not_ruined_by_pacing_another_thread() {
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("--cores 50").cuda();
    probe.ok("spin-kernel 1000 0");
    for _ in 0..10 {
        probe.ok("capture 1000000 100");
    }
}

#[test]
fn launches_still_work_on_a_driver_that_cannot_time_them() {
    let machine = TestMachine::new("--unsupported cuEventCreate,cuStreamIsCapturing");
    let mut probe = machine.tenant("--cores 50").cuda();
    probe.ok("capture 1000 10");
    probe.ok("spin-kernel 1000 1");
    while machine.process(&probe).busy_ns < 50_000_000 {
        probe.ok("pid");
    }
    assert!(probe.stderr().contains("cannot time kernels"));
}

#[test]
fn a_process_with_a_tighter_share_does_not_hold_its_siblings_back() {
    let _lock = lock_timed_tests();
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--cores 60");
    let (mut modest, mut sibling) = (tenant.with("ALIQUOT_CORES", "10").cuda(), tenant.cuda());
    modest.ok("spin-kernel 2000 5");
    sibling.ok("spin-kernel 2000 5");
    assert_shares(&machine, &[("modest", vec![modest.pid()], 10.0), ("sibling", vec![sibling.pid()], 50.0)]);
}

#[test]
fn a_process_that_ends_after_one_kernel_still_pays_for_it() {
    let machine = TestMachine::new("--no-process-samples");
    for ending in ["", "destroy"] {
        let tenant = machine.tenant("--cores 10");
        let began = std::time::Instant::now();
        let mut shell = tenant.command("sh");
        let script = format!(
            "for kernel in 200000 1; do printf '%s\\n' init 'context 0' \"timed $kernel 1\" {ending} | \"$0\"; done"
        );
        stdout_of(shell.args(["-c", &script]).arg(probe_program(Route::DLSYM)));
        assert!(began.elapsed().as_millis() > 1400, "{ending:?}: {:?}", began.elapsed());
    }
}

#[test]
fn a_killed_process_leaves_no_debt_to_its_siblings() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--cores 1");
    let (mut debtor, mut sibling) = (tenant.cuda(), tenant.cuda());
    // Paying for this would take most of a minute.
    debtor.ok("timed 1000000 1");
    debtor.send("timed 1000000 1");
    sleep(Duration::from_millis(500));
    sibling.send("timed 100 2");
    sleep(Duration::from_millis(500));
    assert!(machine.process(&sibling).busy_ns < 200_000, "the sibling did not share the debt");

    drop(debtor);
    let killed = std::time::Instant::now();
    assert_eq!(sibling.receive()[0], 0);
    assert!(killed.elapsed() < Duration::from_secs(10), "{:?}", killed.elapsed());
}

#[test]
fn kernels_that_wait_for_each_other_across_cards_keep_going() {
    let _lock = lock_timed_tests();
    for kernel in ["nccl", "meet"] {
        let machine = TestMachine::new("--cards 16Gi,16Gi");
        let mut ranks = [(0, 20), (1, 60)].map(|(card, cores)| {
            let mut probe = machine.tenant(&format!("--cores {cores}")).probe(Route::RESOLVER);
            for command in ["init", &format!("context {card}"), &format!("spin-{kernel} 2000 1")] {
                probe.ok(command);
            }
            probe
        });
        sleep(Duration::from_secs(6));
        ranks[0].ok("statistics");
        sleep(Duration::from_secs(2));
        // The smaller share allows 200.
        let [launches, ..] = ranks[0].ok("statistics");
        assert!((100..300).contains(&launches), "{kernel}: {launches}");
    }
}

#[test]
fn the_thread_that_paces_ends_when_the_process_is_idle() {
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("--cores 50").cuda();
    let threads = |probe: &Probe| std::fs::read_dir(format!("/proc/{}/task", probe.pid())).unwrap().count();
    let own = threads(&probe);
    probe.ok("timed 1000 4");
    assert_eq!(threads(&probe), own + 1);
    assert!((0..100).any(|_| {
        sleep(Duration::from_millis(100));
        threads(&probe) == own
    }));
}

#[test]
fn each_card_has_an_allowance_of_its_own() {
    let _lock = lock_timed_tests();
    let machine = TestMachine::new("--cards 16Gi,16Gi");
    let tenant = machine.tenant("--cores 30");
    let mut probes = ["0", "1"].map(|card| tenant.with("CUDA_VISIBLE_DEVICES", card).cuda());
    probes.iter_mut().for_each(|probe| _ = probe.ok("spin-kernel 1000 5"));
    assert_shares(&machine, &probes.each_ref().map(|probe| ("a card", vec![probe.pid()], 30.0)));
}
