//! The real shim holds a tenant to its share of card time.
//!
//! The probe's command `spin-HOW MICROSECONDS N` starts a thread that launches kernels of that length without end.
//! It waits for the card after every N launches, or never if N is 0.

use std::thread::sleep;
use std::time::{Duration, Instant};

use aliquot_share::limiter::tuning::{MAX_CREDIT, MAX_DEBT};
use aliquot_share::usage;
use ld_preload_tests::*;

/// Starts a probe that runs `work` on one card.
fn start_on_card(tenant: &Tenant, route: Route, card: usize, work: &str) -> Probe {
    let mut probe = tenant.probe(route);
    for command in ["init", &format!("context {card}"), work] {
        probe.ok(command);
    }
    probe
}

/// Runs each case with 30 cores, on a card of its own. `flags` describe the simulated driver.
fn assert_each_gets_30_alone(flags: &str, cases: &[(Route, &str)]) {
    let machine = TestMachine::new(&format!("{flags} --cards {}", vec!["16Gi"; cases.len()].join(",")));
    let start = |(card, &(route, work))| start_on_card(&machine.tenant("--cores 30"), route, card, work);
    let probes = Vec::from_iter(cases.iter().enumerate().map(start));

    let card_time = CardTime::measure(&machine);
    for ((route, work), probe) in cases.iter().zip(&probes) {
        card_time.assert_share(&format!("{work} by {route:?}"), &[probe.pid()], 30.0);
    }
}

#[test]
fn launches_are_throttled_through_every_route() {
    assert_each_gets_30_alone("", &Route::ALL.map(|route| (route, "spin-kernel 2000 5")));
}

#[test]
fn every_way_of_launching_is_throttled() {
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
        &[(Route::RESOLVER, "spin-kernel 100000 1"), (Route::RESOLVER, "spin-kernel 1000 1")],
    );
}

#[test]
fn kernels_are_still_timed_after_a_context_is_destroyed_during_a_capture() {
    let machine = TestMachine::new("--no-process-samples --unsupported cuEventElapsedTime_v2");
    let mut probe = machine.tenant("--cores 30").cuda();
    for command in ["begin-capture", "destroy", "context 0", "spin-kernel 2000 5"] {
        probe.ok(command);
    }
    assert_shares(&machine, &[("the new context", vec![probe.pid()], 30.0)]);
}

#[test]
fn two_tenants_with_unlike_kernels_each_get_their_share() {
    let machine = TestMachine::new("--host-pids");
    let (mut small, mut large) = (machine.tenant("--cores 20").cuda(), machine.tenant("--cores 65").cuda());
    small.ok("spin-kernel 20000 1");
    large.ok("spin-kernel 100 0");
    assert_shares(&machine, &[("small", vec![small.pid()], 20.0), ("large", vec![large.pid()], 65.0)]);
}

#[test]
fn a_tenants_processes_share_one_token_bucket() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--cores 30");
    let probes = [(); 2].map(|()| start_on_card(&tenant, Route::RESOLVER, 0, "spin-kernel 1000 5"));
    assert_shares(&machine, &[("the tenant", probes.iter().map(|probe| probe.pid()).collect(), 30.0)]);
}

#[test]
fn each_card_has_its_own_token_bucket() {
    let machine = TestMachine::new("--cards 16Gi,16Gi");
    let tenant = machine.tenant("--cores 30");
    let [first, second] = ["0", "1"].map(|card| {
        start_on_card(&tenant.with("CUDA_VISIBLE_DEVICES", card), Route::RESOLVER, 0, "spin-kernel 1000 5")
    });
    assert_shares(&machine, &[("card 0", vec![first.pid()], 30.0), ("card 1", vec![second.pid()], 30.0)]);
}

#[test]
fn a_process_with_a_tighter_share_does_not_hold_its_siblings_back() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--cores 60");
    let (mut tighter, mut sibling) = (tenant.with("ALIQUOT_CORES", "10").cuda(), tenant.cuda());
    tighter.ok("spin-kernel 2000 5");
    sibling.ok("spin-kernel 2000 5");

    let card_time = CardTime::measure(&machine);
    card_time.assert_share("the tighter process", &[tighter.pid()], 10.0);
    card_time.assert_at_least("its sibling", &[sibling.pid()], 50.0 - SHARE_MARGIN);
    card_time.assert_share("the tenant", &[tighter.pid(), sibling.pid()], 60.0);
}

#[test]
fn throttling_one_thread_does_not_invalidate_another_threads_capture() {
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
    eventually("50 kernels have run", || machine.process(&probe).busy_ns >= 50_000_000);
    assert!(probe.stderr().contains("cannot time kernels"), "{}", probe.stderr());
}

#[test]
fn a_process_that_ends_after_one_kernel_is_still_charged_for_it() {
    let machine = TestMachine::new("--no-process-samples");
    for last_command in ["", "destroy"] {
        // The first process runs a kernel of 200 ms and exits. The second must then wait for the tenant's debt.
        let script = format!(
            r#"for microseconds in 200000 1; do
                printf '%s\n' init 'context 0' "timed $microseconds 1" {last_command} | "$0"
            done"#
        );
        let mut shell = machine.tenant("--cores 10").command("sh");
        shell.args(["-c", &script]).arg(probe_program(Route::DLSYM));

        let began = Instant::now();
        stdout_of(&mut shell);
        // Credit and the allowed debt cover 55 ms. At 10 cores, the other 145 ms take 1.45 s to earn.
        assert!(began.elapsed() > Duration::from_millis(1400), "{last_command:?}: {:?}", began.elapsed());
    }
}

#[test]
fn a_killed_process_leaves_no_debt_to_its_siblings() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--cores 1");
    let (mut debtor, mut sibling) = (tenant.cuda(), tenant.cuda());
    // At 1 core, the debt for this kernel would take most of a minute to pay off.
    debtor.ok("timed 1000000 1");
    debtor.send("timed 1000000 1");
    eventually("the debtor is throttled", || {
        !usage::read(tenant.variable("ALIQUOT_LEDGER").as_ref()).unwrap().cards[0].throttled.is_zero()
    });
    sibling.send("timed 100 2");
    sleep(Duration::from_millis(500));
    assert!(machine.process(&sibling).busy_ns < 200_000, "the debt did not hold the sibling back");

    drop(debtor);

    within(Duration::from_secs(10), sibling.pid(), "the sibling's kernels have run", || {
        machine.process(&sibling).busy_ns >= 100_000
    });
    assert_eq!(sibling.receive()[0], 0);
}

/// Runs the two ranks of a collective on two cards, with 20 and 60 cores. Each kernel waits on its card for the other
/// rank's, so the smaller share sets the rate of both.
fn assert_collective_runs_at_the_smaller_share(kernel_name: &str) {
    const KERNEL: Duration = Duration::from_millis(2);
    let machine = TestMachine::new("--cards 16Gi,16Gi");
    let work = format!("spin-{kernel_name} {} 1", KERNEL.as_micros());
    let mut ranks = [(0, "--cores 20"), (1, "--cores 60")]
        .map(|(card, flags)| start_on_card(&machine.tenant(flags), Route::RESOLVER, card, &work));
    let pids = ranks.each_ref().map(|rank| rank.pid());
    // The limiter forgives the debt when it recognises a collective, so the count starts well after that.
    let mut launched = 0;
    eventually("the ranks have met 100 times", || {
        launched += ranks[0].ok("statistics")[0];
        launched >= 100
    });

    let (began, mut clock) = (Instant::now(), ProgressClock::start(&pids));
    ranks[0].ok("statistics");
    sleep(Duration::from_secs(3));
    let unstalled = clock.elapsed();
    let [launches, ..] = ranks[0].ok("statistics");

    let work_done = KERNEL * launches as u32;
    let most = began.elapsed() / 5 + Duration::from_nanos(MAX_CREDIT + MAX_DEBT) + KERNEL;
    let least = unstalled / 10;
    assert!((least..=most).contains(&work_done), "{work_done:?} of work is not from {least:?} to {most:?}");
    eventually("the ranks meet again", || ranks[0].ok("statistics")[0] > 0);
}

#[test]
fn a_collective_with_nccl_in_its_name_runs_at_the_smaller_share() {
    assert_collective_runs_at_the_smaller_share("nccl");
}

#[test]
fn a_collective_with_another_name_runs_at_the_smaller_share() {
    assert_collective_runs_at_the_smaller_share("meet");
}

#[test]
fn the_limiters_thread_ends_when_the_process_is_idle() {
    let machine = TestMachine::new("");
    let mut probe = machine.tenant("--cores 50").cuda();
    let idle_threads = probe.thread_count();
    eventually("a launch has started the limiter's thread", || {
        probe.ok("timed 1000 4");
        probe.thread_count() == idle_threads + 1
    });
    within(Duration::from_secs(10), probe.pid(), "the limiter's thread has ended", || {
        probe.thread_count() == idle_threads
    });
}
