//! Measures how near tenants come to their shares of time, from the simulated card's own figures.

use std::sync::Mutex;
use std::thread::sleep;
use std::time::Duration;

use ld_preload_tests::*;

use crate::limiter::Limiter;
use crate::{print_heading, print_row};

const SHARES: [u32; 4] = [5, 30, 60, 90];
const NO_SAMPLES: &str = "--no-process-samples";
const SLOW_SAMPLES: &str = "--sample-period-ms 1000";

/// What one tenant asked for and received.
pub struct Point {
    pub limiter: String,
    pub asked: f64,
    pub received: f64,
}

/// One tenant in a run.
#[derive(Clone)]
struct Member {
    /// Its share, or zero if it runs with no limiter.
    cores: u32,
    /// For each of its processes, the probe's `spin-` commands without that prefix. Each starts one thread.
    processes: Vec<Vec<&'static str>>,
}

/// Describes a tenant that has one process with one thread.
fn member(cores: u32, work: &'static str) -> Member {
    Member { cores, processes: vec![vec![work]] }
}

impl Member {
    /// Returns the time from one of its longest kernels to the next, when it is held to its share.
    fn cycle(&self) -> Duration {
        let microseconds = |work: &&str| work.split(' ').nth(1).unwrap().parse::<u64>().unwrap();
        let longest = self.processes.iter().flatten().map(microseconds).max().unwrap();
        Duration::from_micros(longest * 100).checked_div(self.cores).unwrap_or_default()
    }

    /// Returns how long to measure: a whole number of cycles, at least ten, that last at least three seconds.
    fn window(&self) -> Duration {
        let cycle = self.cycle().max(Duration::from_micros(1));
        cycle * (3.0 / cycle.as_secs_f64()).ceil().max(10.0) as u32
    }
}

/// Runs the members on one card, and returns the percentage of its time that each receives after the first second.
fn run(limiter: &Limiter, flags: &str, members: &[Member]) -> Vec<f64> {
    let machine = TestMachine::new(&format!("{flags} --cards 32Gi"));
    let start = |member: &Member| {
        let tenant =
            if member.cores == 0 { machine.tenant("") } else { limiter.tenant(&machine, member.cores) };

        let start_one = |_| {
            let mut probe = tenant.probe(Route::DLSYM);
            ["init", "primary-context 0", "kernel"].into_iter().for_each(|command| _ = probe.ok(command));
            probe
        };
        Vec::from_iter(member.processes.iter().map(start_one))
    };
    let mut probes = Vec::from_iter(members.iter().map(start));
    for (member, probes) in members.iter().zip(&mut probes) {
        for (threads, probe) in member.processes.iter().zip(probes) {
            threads.iter().for_each(|work| _ = probe.ok(&format!("spin-{work}")));
        }
    }

    sleep(Duration::from_secs(1));
    let measure = |member: &Member, pids: Vec<u32>| {
        let before = machine.card(0);
        sleep(member.window());
        let after = machine.card(0);
        pids.iter().map(|&pid| after.busy_percent_since(&before, pid)).sum::<f64>()
    };
    std::thread::scope(|scope| {
        let pids = probes.iter().map(|probes| Vec::from_iter(probes.iter().map(|probe| probe.pid())));
        let watchers = Vec::from_iter(
            members.iter().zip(pids).map(|(member, pids)| scope.spawn(|| measure(member, pids))),
        );
        watchers.into_iter().map(|watcher| watcher.join().unwrap()).collect()
    })
}

/// Prints a row with the worst miss in `runs`, and adds every result to `points`.
///
/// Each run has its own machine, and `at_once` of them run at the same time. A share is left out if the work cannot use
/// that much of the card even on the bare driver.
fn print_case(
    cells: &[&str],
    limiters: &[Limiter],
    flags: &str,
    (runs, at_once): (&[Vec<Member>], usize),
    points: &Mutex<Vec<Point>>,
) {
    let mut most = f64::MAX;
    print_row(cells, limiters, |limiter| {
        let run_all = |some: &[Vec<Member>]| {
            std::thread::scope(|scope| {
                let started =
                    Vec::from_iter(some.iter().map(|members| scope.spawn(|| run(limiter, flags, members))));
                Vec::from_iter(started.into_iter().flat_map(|run| run.join().unwrap()))
            })
        };
        let all = runs.iter().flatten().zip(runs.chunks(at_once).flat_map(run_all));
        let mut results = Vec::from_iter(all.map(|(member, got)| (f64::from(member.cores), got)));
        if matches!(limiter, Limiter::Bare) && runs[0].len() == 1 {
            most = results.iter().map(|&(_, received)| received).fold(0.0, f64::max);
        }
        results.retain(|&(asked, _)| asked > 0.0 && asked + 2.0 < most);
        let point = |&(asked, received)| Point { limiter: limiter.name().into(), asked, received };
        points.lock().unwrap().extend(results.iter().map(point));
        let miss = |(asked, received): &(f64, f64)| (received - asked).abs();
        let worst = results.iter().max_by(|a, b| miss(a).total_cmp(&miss(b))).unwrap();
        format!("{:.1} ({:.1} for {})", miss(worst), worst.1, worst.0)
    });
}

/// Prints the tables for one tenant on its own card. A case is its name, its work, and its goals with NVML's
/// per-process samples and without them.
pub fn print_alone(limiters: &[Limiter]) -> Vec<Point> {
    let cases = [
        ("20 µs, no sync", "kernel 20 0", "2", "2"),
        ("20 µs, a sync after each", "kernel 20 1", "2", "2"),
        ("1 ms, a sync after each", "kernel 1000 1", "2", "2"),
        ("1 ms, a large grid", "large-grid 1000 0", "2", "2"),
        ("200 ms, no sync", "kernel 200000 0", "2", "2"),
        ("100 µs on two streams", "two-streams 100 0", "2", "2"),
        ("5 ms on four streams", "four-streams 5000 8", "2", "2"),
        ("Cooperative", "cooperative 500 10", "2", "2"),
        ("`cuLaunchKernelEx`", "ex 500 10", "2", "2"),
        ("Graphs of 20 × 100 µs", "graph 100 0", "2", "2"),
        ("Data-dependent, up to 4 ms", "varying 2000 0", "2", "5"),
    ];
    let points = Mutex::default();
    for (title, flags) in [("Alone", ""), ("Alone, with no per-process samples", NO_SAMPLES)] {
        print_heading(
            &format!("{title}: the worst miss in points, at {SHARES:?} cores"),
            &["Kernels", "Goal"],
            limiters,
        );
        for (name, work, goal, goal_without_samples) in cases {
            let runs = SHARES.map(|cores| vec![member(cores, work)]);
            // Launching short kernels keeps a processor busy. Four such runs at once would measure the host instead.
            let at_once =
                if work.starts_with("kernel 20 ") || work.contains(" 100 0") { 1 } else { SHARES.len() };

            print_case(
                &[name, if flags.is_empty() { goal } else { goal_without_samples }],
                limiters,
                flags,
                (&runs, at_once),
                &points,
            );
        }
    }
    points.into_inner().unwrap()
}

/// Prints the table for several tenants on one card. A case is its name, its goal, the simulator's flags and its runs.
pub fn print_together(limiters: &[Limiter]) -> Vec<Point> {
    let unlike = [
        "kernel 100 0",
        "kernel 20000 1",
        "kernel 1000 10",
        "graph 250 0",
        "kernel 400 0",
        "kernel 50000 0",
        "ex 10000 2",
        "kernel 2000 0",
    ];
    let mixed_group = |shares: &[u32], first: usize| {
        Vec::from_iter(
            shares.iter().zip(unlike.iter().cycle().skip(first)).map(|(&cores, work)| member(cores, work)),
        )
    };
    let mixed_groups =
        |shares: &[u32]| vec![mixed_group(shares, 0), mixed_group(shares, 1), mixed_group(shares, 4)];
    let alike = ["kernel 100 0", "kernel 100 1", "kernel 20000 0", "kernel 20000 1"]
        .map(|work| vec![member(30, work), member(70, work)]);
    let beside = ["kernel 100 0", "kernel 2000 5", "kernel 50000 1"]
        .map(|work| vec![member(30, work), member(0, "kernel 10000 4")]);
    let processes =
        vec![vec!["kernel 100 0", "kernel 5000 1"], vec!["kernel 1000 1"], vec!["kernel 20000 0"]];

    let cases = [
        ("30 and 70, like kernels", "3", "", alike.to_vec()),
        ("The same on 40 multiprocessors", "3", "--multiprocessors 40", alike[..1].to_vec()),
        ("The same on 188", "3", "--multiprocessors 188", alike[..1].to_vec()),
        ("30 and 70, unlike kernels", "3", "", mixed_groups(&[30, 70])),
        ("10, 15, 25 and 40", "3", "", mixed_groups(&[10, 15, 25, 40])),
        ("Eight tenants", "3", "", mixed_groups(&[5, 5, 10, 10, 10, 15, 15, 20])),
        ("30 beside a process with no limit", "5", "", beside.to_vec()),
        ("30 and 70, samples once a second", "5", SLOW_SAMPLES, mixed_groups(&[30, 70])),
        ("Four tenants, samples once a second", "5", SLOW_SAMPLES, mixed_groups(&[10, 15, 25, 40])),
        ("30 and 70, no samples", "5", NO_SAMPLES, mixed_groups(&[30, 70])),
        ("Four tenants, no samples", "5", NO_SAMPLES, mixed_groups(&[10, 15, 25, 40])),
        (
            "Three processes and four threads in one tenant",
            "3",
            "",
            vec![vec![Member { cores: 40, processes }]],
        ),
    ];
    print_heading("Together: the worst miss in points", &["Tenants", "Goal"], limiters);
    let points = Mutex::default();
    cases
        .iter()
        .for_each(|(name, goal, flags, runs)| print_case(&[name, goal], limiters, flags, (runs, 1), &points));
    points.into_inner().unwrap()
}
