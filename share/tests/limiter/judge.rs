//! Judges whether tenants got their shares. It compares the work that each does with what the same load does alone.

use aliquot_share::time::*;

use crate::world::{Hardware, Load, Program, World};

/// How far the tenants of one case were from their shares.
pub struct Verdict {
    /// The largest miss, in points of the card's time.
    pub miss: f64,
    pub description: String,
}

/// Runs a load on a card of its own. Returns its work, and the percentage of the time for which the card is busy.
fn alone(hardware: Hardware, program: &Program) -> (f64, f64) {
    let span = (10 * program.load.longest()).max(SECOND);
    let mut world =
        World::new(hardware, &[Program { cores: 0, starts: 0, tenant: None, ..program.clone() }], 0);
    world.run(span / 10);
    let before = world.cards[0].busy;
    (world.run(span)[0], 100.0 * (world.cards[0].busy - before) as f64 / span as f64)
}

/// Returns how long to measure: four seconds, or enough for twenty of the longest launches at their share.
fn window(programs: &[Program]) -> Nanos {
    let cycle = |it: &Program| (it.load.longest() * 100).checked_div(it.cores.into()).unwrap_or(0);
    (20 * programs.iter().map(cycle).max().unwrap()).max(4 * SECOND)
}

/// Runs the programs together. Returns the work of each once they have settled, and the card's idle percentage.
fn play(hardware: Hardware, programs: &[Program], seed: u64) -> (Vec<f64>, f64) {
    let (mut world, span) = (World::new(hardware, programs, seed), window(programs));
    world.run(2 * SECOND);
    let before = world.cards[0].busy;
    (world.run(span), 100.0 - 100.0 * (world.cards[0].busy - before) as f64 / span as f64)
}

/// Runs a case, and measures how far each tenant is from what it should get.
///
/// A tenant should get its share, or what it uses alone if that is less. If context switches leave too little for
/// everyone, each should get its proportion of what is left. A limiter can only slow a tenant down. So a tenant that
/// is under its share, or beside processes that take no turns, is not expected to get more than it would with no
/// limit.
pub fn judge(hardware: Hardware, programs: &[Program], seed: u64) -> Verdict {
    let solo = Vec::from_iter(programs.iter().map(|program| alone(hardware, program)));
    let points = |index: usize, work: &[f64]| work[index] / solo[index].0 * solo[index].1;
    let (work, idle) = play(hardware, programs, seed);
    let limited = Vec::from_iter((0..programs.len()).filter(|&index| programs[index].cores > 0));
    let wanted = |&index: &usize| f64::from(programs[index].cores).min(solo[index].1);
    let left = limited.iter().map(|&index| points(index, &work)).sum::<f64>() + idle;
    // A load that keeps the card busy leaves only gaps that are too short for another to use.
    let is_card_bound = |index: &&usize| solo[**index].1 > 85.0;
    let needed: f64 = limited.iter().filter(is_card_bound).map(|index| wanted(index) / solo[*index].1).sum();
    let part = (left / limited.iter().map(wanted).sum::<f64>()).min(1.0 / needed.max(1.0));

    let least = |index: usize| {
        if hardware.has_board && limited.len() == programs.len() && wanted(&index) < solo[index].1 {
            return wanted(&index) * part;
        }
        let mut unlimited = programs.to_vec();
        unlimited[index].cores = 0;
        (wanted(&index) * part).min(points(index, &play(hardware, &unlimited, seed).0))
    };
    let mut verdict = Verdict { miss: 0.0, description: String::new() };
    for (index, Program { load: Load { name, .. }, cores, .. }) in programs.iter().enumerate() {
        let received = points(index, &work);
        if *cores > 0 {
            let over = received - f64::from(*cores);
            let under = if received < wanted(&index) - 0.5 { least(index) - received } else { 0.0 };
            verdict.miss = verdict.miss.max(over).max(under);
        }
        verdict.description += &format!("{name} {received:.1} for {:.0}; ", wanted(&index));
    }
    verdict
}
