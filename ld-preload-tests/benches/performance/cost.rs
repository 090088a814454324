//! Measures what a limiter adds to each call, and to a program that does not use CUDA.

use std::path::PathBuf;
use std::process::Command;

use ld_preload_tests::*;

use crate::limiter::Limiter;
use crate::{print_heading, print_row};

const ROUNDS: usize = 5;
/// These flags make the simulated driver's calls take no time. Its own costs would otherwise hide what a limiter adds,
/// and empty kernels would fill the card's queue.
const FREE_CALLS: &str = "--no-host-costs --kernel-gap-ns 0 --launch-latency-ns 0 --event-ns 0";

/// A run of `programs/cost.c`.
#[derive(Clone, Copy)]
struct Work {
    what: &'static str,
    count: u64,
    extra: u64,
    cores: u32,
}

/// Stands for a tenant with no cores share, beside an idle one that has such a share.
const BESIDE_A_BOOKING: u32 = 0;

fn program() -> PathBuf {
    compile("cost.c", "cost", &["-O2"])
}

impl Work {
    /// Runs the program, and returns its figure and its standard error. `tool` is a profiler's command line, or empty.
    fn run(self, limiter: &Limiter, tool: &str) -> (u64, String) {
        let machine = TestMachine::new(FREE_CALLS);
        let neighbour = (self.cores == BESIDE_A_BOOKING).then(|| limiter.tenant(&machine, 30).cuda());
        let mut command =
            limiter.tenant(&machine, if neighbour.is_some() { 100 } else { self.cores }).command("env");
        command.envs((0..500).map(|index| (format!("VARIABLE_{index}"), "value")));
        command.args(tool.split_whitespace()).current_dir(machine.scratch());
        let output = self.arguments(&mut command).output().unwrap();
        let [figure, stderr] =
            [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
        let figure = figure.lines().last().and_then(|line| line.split(' ').nth(1)?.parse().ok());
        (figure.unwrap_or_else(|| panic!("{} under {tool:?}: {stderr}", self.what)), stderr)
    }

    fn arguments(self, command: &mut Command) -> &mut Command {
        command.arg(program()).args([self.what, &self.count.to_string(), &self.extra.to_string()])
    }

    /// Returns the least figure of several runs, because other work on the host can only make a figure larger.
    fn least(self, limiter: &Limiter) -> u64 {
        (0..ROUNDS).map(|_| self.run(limiter, "").0).min().unwrap()
    }

    /// Counts the instructions for each repetition.
    fn instructions(self, limiter: &Limiter) -> f64 {
        let (_, report) = self.run(limiter, "valgrind --tool=callgrind --toggle-collect=measured*");
        let count: f64 =
            report.split("Collected :").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
        count / (self.count * if self.what == "launch" { self.extra } else { 1 }) as f64
    }

    /// Counts the main thread's system calls for each repetition. It compares two runs, so that start-up cancels out.
    fn system_calls(self, limiter: &Limiter) -> f64 {
        let [once, twice] = [self.count, 2 * self.count].map(|count| {
            let (_, report) =
                Self { count, ..self }.run(limiter, "strace --summary-only --summary-columns=calls,name");
            let total = report.lines().rfind(|line| line.ends_with("total")).unwrap();
            total.split_whitespace().next().unwrap().parse::<f64>().unwrap()
        });
        (twice - once) / self.count as f64
    }
}

/// Has 300 processes in 60 tenants call `cuInit` together, and returns the 99th percentile in milliseconds.
fn simultaneous_start(limiter: &Limiter) -> f64 {
    let machine = TestMachine::new("--context-ms 300 --cards 128Gi");
    let work = Work { what: "init", count: 0, extra: 0, cores: 10 };
    let tenants = Vec::from_iter((0..60).map(|_| limiter.tenant(&machine, work.cores)));
    let start = |tenant: &Tenant| Probe::start(work.arguments(&mut tenant.command("env")));
    let mut probes = Vec::from_iter(tenants.iter().flat_map(|tenant| [tenant; 5]).map(start));
    probes.iter_mut().for_each(|probe| _ = probe.receive());
    probes.iter_mut().for_each(|probe| probe.send(""));
    let mut times = Vec::from_iter(probes.iter_mut().map(|probe| probe.receive()[1]));
    times.sort();
    times[times.len() * 99 / 100 - 1] as f64 / 1e6
}

/// Prints a row with the bare driver's figure, followed by what each limiter adds to that.
fn print_added(
    name: &str,
    goal: &str,
    limiters: &[Limiter],
    decimals: usize,
    measure: impl Fn(&Limiter) -> f64,
) {
    let mut bare = None;
    print_row(&[name, goal], limiters, |limiter| match (bare, measure(limiter)) {
        (None, figure) => format!("{:.decimals$}", bare.insert(figure)),
        (Some(bare), figure) => format!("{:+.decimals$}", figure - bare),
    });
}

pub fn print(limiters: &[Limiter]) {
    print_heading("Cost", &["Case", "Goal"], limiters);
    for (name, live) in [("An allocation and its free", 1), ("The same beside 100,000 live ones", 100_000)] {
        let work = Work { what: "allocate", count: 10_000, extra: live, cores: 30 };
        print_added(&format!("{name}: instructions"), "+500", limiters, 0, |it| work.instructions(it));
        print_added(&format!("{name}: system calls"), "+0", limiters, 2, |it| work.system_calls(it));
        print_added(&format!("{name}: ns"), "", limiters, 0, |it| work.least(it) as f64);
    }
    for (name, threads, cores) in
        [("A launch", 1, 50), ("On 8 threads", 8, 50), ("With no cores share", 1, 100)]
    {
        let work = Work { what: "launch", count: 1_000_000 / threads, extra: threads, cores };
        let shorter = Work { count: work.count / 10, ..work };
        print_added(&format!("{name}: instructions"), "+100", limiters, 0, |it| shorter.instructions(it));
        if threads == 1 {
            print_added(&format!("{name}: system calls"), "+0", limiters, 2, |it| shorter.system_calls(it));
        }
        print_added(&format!("{name}: ns"), "+100", limiters, 0, |it| work.least(it) as f64);
    }
    for (name, cores) in [
        ("As the runtime launches", 50),
        ("The same with no cores share", 100),
        ("That beside a booked tenant", BESIDE_A_BOOKING),
    ] {
        let work = Work { what: "runtime", count: 100_000, extra: 0, cores };
        print_added(&format!("{name}: instructions"), "", limiters, 0, |it| work.instructions(it));
        print_added(&format!("{name}: ns"), "+100", limiters, 0, |it| work.least(it) as f64);
        for (caches, extra) in [("the first cache", 128), ("two caches", 4096)] {
            let cold = Work { count: 2_000_000 / extra.max(400), extra, ..work };
            print_added(&format!("{name}, {caches} cold: ns"), "+100", limiters, 0, |it| {
                cold.least(it) as f64
            });
        }
    }
    let without_cuda = |what| Work { what, count: 300, extra: 0, cores: 30 };
    print_added("A program without CUDA: start, ms", "+0.5", limiters, 2, |it| {
        without_cuda("start").least(it) as f64 / 1e6
    });
    print_added("Its private memory, KiB", "+1024", limiters, 0, |it| {
        without_cuda("memory").least(it) as f64 / 1024.0
    });
    print_added("`cuInit` in 300 processes at once: p99, ms", "+100", limiters, 0, simultaneous_start);
}
