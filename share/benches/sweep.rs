//! Runs the limiter's cases in simulated time, on an H200 and on random other cards, and prints the worst misses.
//!
//! `cargo bench --bench sweep -- [CARDS [GROUP]]` runs each group whose name contains GROUP on CARDS random cards.
//! With `VERBOSE=1` it prints every case that misses its goal.

#![allow(dead_code, reason = "the tests use the rest of the shared modules")]

#[path = "../tests/limiter/cases.rs"]
mod cases;
#[path = "../tests/limiter/judge.rs"]
mod judge;
#[path = "../tests/limiter/world/mod.rs"]
mod world;

use aliquot_share::time::{MICROSECOND as US, MILLISECOND as MS, Nanos, SECOND};
use cases::*;
use judge::{Verdict, judge};
use world::{Hardware, Pids, Samples};

struct Group {
    name: &'static str,
    goal: f64,
    has_board: bool,
    cases: Vec<Case>,
}

fn groups() -> Vec<Group> {
    let group = |name, goal, has_board, cases| Group { name, goal, has_board, cases };
    let (long, short): (Vec<_>, Vec<_>) = synthetic().into_iter().partition(|load| load.longest() > 2 * MS);
    let mixed = Vec::from_iter(traces().into_iter().cycle().zip(synthetic()).flat_map(<[_; 2]>::from));
    vec![
        group("Alone", 2.0, true, alone(&[traces(), synthetic()].concat())),
        group("Pairs of traces", 3.0, true, pairs(&traces())),
        group("Two to eight traces", 3.0, true, groups_of_tenants(&traces())),
        group("Two to eight, synthetic", 3.0, true, groups_of_tenants(&synthetic())),
        group("Two to eight, mixed", 3.0, true, groups_of_tenants(&mixed)),
        group("No board, pairs of traces", 5.0, false, pairs(&traces())),
        group("No board, pairs of short kernels", 5.0, false, pairs(&short)),
        group("No board, pairs of long kernels", 5.0, false, pairs(&long)),
        group("Beside no limit, traces", 5.0, true, beside_unlimited(&traces())),
        group("Beside no limit, short kernels", 5.0, true, beside_unlimited(&short)),
        group("Beside no limit, long kernels", 5.0, true, beside_unlimited(&long)),
    ]
}

/// Returns a card with random properties.
pub fn any_hardware(random: &mut fastrand::Rng) -> Hardware {
    let mut between =
        |least: Nanos, most: Nanos| (least as f64 * (most as f64 / least as f64).powf(random.f64())) as Nanos;
    Hardware {
        slice: between(500 * US, 30 * MS),
        sample_period: between(20 * MS, SECOND),
        switch: random.u64(..=500 * US),
        samples: [Samples::True, Samples::NameOne, Samples::Missing][random.usize(..3)],
        pids: [Pids::Host, Pids::OwnInLists, Pids::Own][random.usize(..3)],
        stamps_at_once: random.bool(),
        ..Hardware::H200
    }
}

/// Prints two table cells: the worst miss, and how many cases met the goal. Returns a description of the worst case.
fn print_cells<'a>(group: &Group, runs: impl Iterator<Item = (Hardware, &'a Case)>) -> String {
    let (mut worst, mut met, mut count) = ((0.0, String::new()), 0, 0);
    for (seed, (hardware, case)) in runs.enumerate() {
        let hardware = Hardware { has_board: group.has_board, ..hardware };
        let Verdict { miss, description } = judge(hardware, case, seed as u64);
        let Hardware { slice, switch, sample_period, samples, pids, stamps_at_once, .. } = hardware;
        let [slice, switch, period] = [slice, switch, sample_period].map(|time| time as f64 / 1e6);
        let stamps = if stamps_at_once { ", stamps at once" } else { "" };
        let case = format!(
            "{miss:.1}: {description}slice {slice:.1}, switch {switch:.2}, {samples:?} every {period:.0} ms, {pids:?}{stamps}"
        );
        if miss > group.goal && std::env::var_os("VERBOSE").is_some() {
            eprintln!("{case}");
        }
        (met, count) = (met + usize::from(miss <= group.goal), count + 1);
        worst = if miss > worst.0 { (miss, case) } else { worst };
    }
    print!(" {:.1} | {met} of {count} |", worst.0);
    worst.1
}

fn main() {
    let mut arguments = std::env::args().skip(1).filter(|word| word != "--bench");
    let cards: usize = arguments.next().map_or(300, |word| word.parse().expect("CARDS is a number"));
    let part = arguments.next().unwrap_or_default();
    println!("Every figure is from SIMULATED time, in points of the card's time.\n");
    println!("| Group | Goal | H200: worst | Within the goal | Other cards: worst | Within the goal |");
    println!("|{}", " --- |".repeat(6));
    let mut worst_cases = Vec::new();
    for group in groups().iter().filter(|group| group.name.contains(&part)) {
        let mut random = fastrand::Rng::with_seed(1);
        let others =
            (0..cards).map(|_| (any_hardware(&mut random), &group.cases[random.usize(..group.cases.len())]));
        print!("| {} | {} |", group.name, group.goal);
        print_cells(group, group.cases.iter().map(|case| (Hardware::H200, case)));
        worst_cases.push(format!("- {}, {}", group.name, print_cells(group, others)));
        println!();
    }
    println!("\nThe worst cases on other cards:\n\n{}", worst_cases.join("\n"));
}
