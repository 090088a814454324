//! Measures the quality of service: how evenly a tenant is throttled, and how collectives, floors, burst and priority behave.
//!
//! Other limiters have no flags for burst and priority, so they are left out of those cases.

use std::thread::sleep;
use std::time::{Duration, Instant};

use ld_preload_tests::*;

use crate::limiter::Limiter;
use crate::{print_heading, print_row};

const SECOND: Duration = Duration::from_secs(1);
/// A server that gets 30 requests a second, each of ten 1 ms kernels. It uses 30% of a card.
const REQUESTS: &str = "spin-kernel 1000 10 33333";

/// Starts a probe on a card, and gives it a command.
fn start(tenant: &Tenant, card: usize, work: &str) -> Probe {
    let mut probe = tenant.probe(Route::DLSYM);
    ["init", &format!("primary-context {card}"), work].into_iter().for_each(|command| _ = probe.ok(command));
    probe
}

/// Returns the percentage of the card's time that a probe receives in the next `span`.
fn share_over(machine: &TestMachine, probe: &Probe, span: Duration) -> f64 {
    let before = machine.card(0);
    sleep(span);
    machine.card(0).busy_percent_since(&before, probe.pid())
}

/// Waits a second, and then returns the probe's statistics for the next three.
fn statistics(probe: &mut Probe) -> [u64; 3] {
    sleep(SECOND);
    probe.ok("statistics");
    sleep(3 * SECOND);
    probe.ok("statistics")
}

/// Counts the launches that are delayed although the tenant uses less than its share.
fn delayed_under_share(limiter: &Limiter) -> String {
    let machine = TestMachine::new("");
    let [launches, delayed, _] = statistics(&mut start(&limiter.tenant(&machine, 40), 0, REQUESTS));
    format!("{delayed} of {launches}")
}

/// Returns the least and the most that a busy tenant receives in a tenth of a second.
fn evenness(limiter: &Limiter) -> String {
    let machine = TestMachine::new("");
    let probe = start(&limiter.tenant(&machine, 30), 0, "spin-kernel 200 0");
    sleep(SECOND);
    let shares = Vec::from_iter((0..30).map(|_| share_over(&machine, &probe, SECOND / 10)));
    format!(
        "{:.0} to {:.0}",
        shares.iter().copied().fold(100.0, f64::min),
        shares.iter().copied().fold(0.0, f64::max)
    )
}

/// Counts the limiter's calls on events for every 100 launches.
fn timing_calls(limiter: &Limiter, microseconds: u64) -> String {
    let machine = TestMachine::new("");
    let mut probe = start(&limiter.tenant(&machine, 30), 0, &format!("spin-kernel {microseconds} 0"));
    sleep(3 * SECOND);
    format!("{:.1}", 100.0 * machine.process(&probe).event_calls as f64 / probe.ok("statistics")[0] as f64)
}

/// Returns the microseconds of CPU time that an idle tenant uses in a second.
fn idle_cpu(limiter: &Limiter) -> String {
    let machine = TestMachine::new("");
    let probe = start(&limiter.tenant(&machine, 30), 0, "timed 1000 4");
    let threads = || std::fs::read_dir(format!("/proc/{}/task", probe.pid())).unwrap();
    let used = |thread: std::io::Result<std::fs::DirEntry>| -> Option<f64> {
        std::fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?.split(' ').next()?.parse().ok()
    };
    sleep(2 * SECOND);
    let before: f64 = threads().filter_map(used).sum();
    sleep(2 * SECOND);
    format!("{:.0}", (threads().filter_map(used).sum::<f64>() - before) / 2e3)
}

/// Returns the percentage of a card's time that a collective spends on useful work, once it has settled.
fn collective(limiter: &Limiter, kernel: &str) -> String {
    let machine = TestMachine::new("--cards 16Gi,16Gi");
    let mut ranks =
        [0, 1].map(|card| start(&limiter.tenant(&machine, 30), card, &format!("spin-{kernel} 2000 1")));
    sleep(6 * SECOND);
    format!("{:.1}", statistics(&mut ranks[0])[0] as f64 * 0.2 / 3.0)
}

/// Returns the percentage of an idle card that a bursting tenant takes, and the milliseconds until a returning tenant
/// has its own share back.
fn burst() -> [f64; 2] {
    let machine = TestMachine::new("");
    let mut owner = start(&machine.tenant("--cores 70"), 0, "kernel");
    let borrower = start(&machine.tenant("--cores 30 --burst"), 0, "spin-kernel 1000 0");
    sleep(SECOND);
    let alone = share_over(&machine, &borrower, 2 * SECOND);
    owner.ok("spin-kernel 1000 0");
    let returned = Instant::now();
    while share_over(&machine, &owner, SECOND / 20) < 65.0 && returned.elapsed() < 3 * SECOND {}
    [alone, returned.elapsed().as_secs_f64() * 1e3]
}

/// Returns a server's p99 latency beside a trainer, as a multiple of its latency alone, and the percentage of the
/// server's idle time that the trainer receives.
fn priority(server_flags: &str, trainer_flags: &str) -> [f64; 2] {
    let machine = TestMachine::new("");
    let mut server = start(&machine.tenant(server_flags), 0, REQUESTS);
    let solo = statistics(&mut server)[2];
    let trainer = start(&machine.tenant(trainer_flags), 0, "spin-kernel 900 50");
    let beside = statistics(&mut server)[2];
    [beside as f64 / solo as f64, share_over(&machine, &trainer, 2 * SECOND) / 0.7]
}

/// Returns what a busy tenant receives in its worst second, of the five after its busy neighbours have started.
fn floor(flags: &str, neighbours: &[&str]) -> f64 {
    let machine = TestMachine::new("");
    let booked = start(&machine.tenant(flags), 0, "spin-kernel 1000 10");
    sleep(SECOND);
    let _neighbours =
        Vec::from_iter(neighbours.iter().map(|it| start(&machine.tenant(it), 0, "spin-kernel 1000 10")));
    (0..5).map(|_| share_over(&machine, &booked, SECOND)).fold(100.0, f64::min)
}

pub fn print(limiters: &[Limiter]) {
    print_heading("Smoothness", &["Case", "Goal"], limiters);
    print_row(
        &["Launches that take over 1 ms, at 30% load with 40 cores", "0"],
        limiters,
        delayed_under_share,
    );
    print_row(&["The share in each tenth of a second, at 30 cores", "30"], limiters, evenness);
    for microseconds in [20, 100] {
        let name = format!("Timing calls for 100 launches of {microseconds} µs");
        print_row(&[&name, "under 10"], limiters, |limiter| timing_calls(limiter, microseconds));
    }
    print_row(&["CPU of an idle tenant, µs a second", "0"], limiters, idle_cpu);
    for (name, kernel) in [("NCCL's name", "nccl"), ("another name", "meet")] {
        let name = format!("Useful work of kernels with {name} that wait for each other, at 30 cores");
        print_row(&[&name, "30"], limiters, |limiter| collective(limiter, kernel));
    }

    let own = &limiters[..2];
    print_heading("Floors, burst and priority", &["Case", "Goal"], own);
    let only_with_aliquot = |figure: f64| {
        move |limiter: &Limiter| {
            if matches!(limiter, Limiter::Bare) { String::new() } else { format!("{figure:.0}") }
        }
    };
    for (name, goal, flags, neighbours) in [
        ("70 cores beside two tenants with only memory", "67", "--cores 70", &["--memory 1Gi"; 2][..]),
        ("The same with a burst", "67", "--cores 70 --burst", &["--memory 1Gi"; 2]),
        (
            "30 cores of low priority beside one of high",
            "27",
            "--cores 30 --priority low",
            &["--priority high"],
        ),
    ] {
        print_row(
            &[&format!("{name}: the worst second"), goal],
            own,
            only_with_aliquot(floor(flags, neighbours)),
        );
    }
    let [alone, given_back] = burst();
    print_row(&["A burst from 30 cores on an empty card", "95"], own, only_with_aliquot(alone));
    print_row(&["Until an owner has its 70 again, ms", "200"], own, only_with_aliquot(given_back));
    let figures = [priority("", ""), priority("--priority high", "--priority low")];
    let column = |limiter: &Limiter| figures[usize::from(matches!(limiter, Limiter::Aliquot))];
    print_row(&["A server's p99 beside a trainer, against solo", "1.1"], own, |it| {
        format!("{:.2}", column(it)[0])
    });
    print_row(&["The trainer's part of the idle time, percent", "60"], own, |it| {
        format!("{:.0}", column(it)[1])
    });
}
