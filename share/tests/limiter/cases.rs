//! The loads and the groups of tenants that the tests and the sweep run.

use aliquot_share::time::*;
use aliquot_simulator::trace::NAMES;

use crate::world::{Load, Program};

/// The programs that share a card in one run.
pub type Case = Vec<Program>;

const US: Nanos = MICROSECOND;
const MS: Nanos = MILLISECOND;
const SPLITS: [&[u32]; 7] = [
    &[25, 65],
    &[30, 70],
    &[20, 20],
    &[10, 30, 50],
    &[25; 4],
    &[10, 15, 25, 40],
    &[5, 5, 10, 10, 10, 15, 15, 20],
];

/// Returns the loads that were recorded from real models.
pub fn traces() -> Vec<Load> {
    NAMES.map(Load::trace).into()
}

/// Returns loads with kernels from 1 µs to 200 ms, with and without synchronization.
pub fn synthetic() -> Vec<Load> {
    #[rustfmt::skip]
    let kernels = [
        (100 * US, 0), (20 * MS, 1), (MS, 10), (US, 0), (5 * MS, 0), (20 * US, 0), (50 * MS, 0), (100 * US, 1),
        (10 * MS, 2), (400 * US, 0), (200 * MS, 1), (5 * US, 100),
    ];
    kernels.map(|(length, batch)| Load::kernels(length, batch)).into()
}

/// Returns each load alone on the card, at four shares.
pub fn alone(loads: &[Load]) -> Vec<Case> {
    [5, 30, 60, 85].iter().flat_map(|&cores| loads.iter().map(move |load| vec![load.at(cores)])).collect()
}

/// Returns every ordered pair of these loads, with three pairs of shares.
pub fn pairs(loads: &[Load]) -> Vec<Case> {
    let all = loads.iter().flat_map(|first| loads.iter().map(move |second| (first, second)));
    all.flat_map(|(first, second)| {
        [(25, 65), (30, 70), (30, 40)].map(|it| vec![first.at(it.0), second.at(it.1)])
    })
    .collect()
}

/// Returns groups of two to eight tenants. In each group, all run the same load or each runs a different one.
pub fn groups_of_tenants(loads: &[Load]) -> Vec<Case> {
    let group = |shares: &[u32], first: usize, step: usize| {
        let tenant = |(index, &cores): (usize, &u32)| loads[(first + index * step) % loads.len()].at(cores);
        Vec::from_iter(shares.iter().enumerate().map(tenant))
    };
    let starts = || (0..loads.len()).flat_map(|first| [(first, 0), (first, 1)]);
    SPLITS.iter().flat_map(|shares| starts().map(move |(first, step)| group(shares, first, step))).collect()
}

/// Returns each load beside each of three unmanaged processes.
pub fn beside_unlimited(loads: &[Load]) -> Vec<Case> {
    let others = [Load::kernels(10 * MS, 4), Load::trace("gpt_train"), Load::trace("llm_eager")];
    let all = loads.iter().flat_map(|load| others.iter().map(move |other| (load, other)));
    all.flat_map(|(load, other)| [10, 30].map(|cores| vec![load.at(cores), other.at(0)])).collect()
}
