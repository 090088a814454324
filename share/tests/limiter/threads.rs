//! A process whose threads launch on streams of their own, so that their kernels overlap.

use aliquot_share::time::*;

use crate::world::{Hardware, Load, Program, World};

const US: Nanos = MICROSECOND;
const MS: Nanos = MILLISECOND;
const SHARE: u32 = 40;

/// Returns the card time of each process, in percent. Kernels that overlap count once.
fn card_time(programs: &[Program], skipped: Nanos, span: Nanos) -> Vec<f64> {
    let mut world = World::new(Hardware::H200, programs, 0);
    let clocks = |world: &World| Vec::from_iter(world.processes.iter().map(|process| process.context.clock));
    world.run(skipped);
    let before = clocks(&world);
    world.run(span);
    let percent = |(after, before): (&Nanos, Nanos)| 100.0 * (after - before) as f64 / span as f64;
    clocks(&world).iter().zip(before).map(percent).collect()
}

fn two_threads(first: (Nanos, usize), second: (Nanos, usize)) -> Program {
    let [first, second] = [first, second].map(|(length, batch)| Load::kernels(length, batch));
    Program { other_threads: vec![second], tenant: Some(0), ..first.at(SHARE) }
}

/// Runs each process alone, beside another process of its tenant, and beside another tenant.
#[track_caller]
fn assert_shares(points: f64, processes: impl IntoIterator<Item = Program>) {
    let neighbour = Load::kernels(MS, 1).at(SHARE);
    let sibling = Program { tenant: Some(0), ..neighbour.clone() };
    let play = |programs: &[Program]| card_time(programs, 2 * SECOND, 10 * SECOND);
    let mut misses = Vec::new();
    for process in processes {
        let mut tenants = play(std::slice::from_ref(&process));
        tenants.push(play(&[process.clone(), sibling.clone()]).iter().sum());
        tenants.extend(play(&[process.clone(), neighbour.clone()]));
        if tenants.iter().any(|received| (received - f64::from(SHARE)).abs() > points) {
            misses
                .push(format!("{} and {}: {tenants:.1?}", process.load.name, process.other_threads[0].name));
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}

#[test]
fn threads_that_overlap_kernels_of_5_ms_or_more_with_others_get_their_share() {
    let others = [(20 * US, 0), (100 * US, 0), (100 * US, 10), (MS, 1), (5 * MS, 1), (20 * MS, 0)];
    let long = [(5 * MS, 1), (20 * MS, 0)];
    assert_shares(3.0, others.into_iter().flat_map(|other| long.map(|long| two_threads(other, long))));
}

/// Only samples show how much such kernels overlap, and the overlap changes with the throttling that it causes.
#[test]
fn threads_that_overlap_short_kernels_get_roughly_their_share() {
    let short = [(20 * US, 0), (100 * US, 0), (100 * US, 10), (MS, 1)];
    let pairs =
        (0..4).flat_map(|first| (first..4).map(move |second| two_threads(short[first], short[second])));
    assert_shares(8.0, pairs);
}

#[test]
fn a_long_kernel_that_is_charged_little_for_its_overlap_cannot_run_far_ahead() {
    let programs = [two_threads((MS, 1), (20 * MS, 0)), Load::kernels(MS, 1).at(SHARE)];
    let received = card_time(&programs, 0, 2 * SECOND);
    assert!((received[0] - f64::from(SHARE)).abs() < 5.0, "{received:?}");
}
