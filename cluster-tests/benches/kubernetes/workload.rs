//! Seeded arrivals and departures of mixed shares.

/// A card has 80Gi to give.
pub const CARD_GIB: u64 = 80;

/// Gibibytes, cores, and how many pods in a hundred are like it.
const MIX: [(u64, u64, usize); 7] =
    [(4, 5, 20), (8, 10, 25), (12, 20, 15), (20, 25, 18), (30, 30, 8), (40, 50, 9), (80, 100, 5)];

#[derive(Clone, Copy)]
pub struct Share {
    pub id: usize,
    pub gib: u64,
    pub cores: u64,
}

/// Some pods leave, and then some come.
#[derive(Default)]
pub struct Step {
    pub departures: Vec<usize>,
    pub arrivals: Vec<Share>,
}

/// The cluster fills to `population`. Then `turnover` random pods leave, each followed by a new one.
pub fn steps(seed: u64, population: usize, turnover: usize, burst: usize) -> Vec<Step> {
    let kinds = Vec::from_iter(MIX.iter().flat_map(|&(gib, cores, weight)| vec![(gib, cores); weight]));
    let (mut random, mut present, mut steps) = (fastrand::Rng::with_seed(seed), Vec::new(), Vec::new());
    for first in (0..population + turnover).step_by(burst) {
        let (ids, mut step) = (first..(first + burst).min(population + turnover), Step::default());
        for _ in population..present.len() + ids.len() {
            step.departures.push(present.swap_remove(random.usize(..present.len())));
        }
        for id in ids {
            let (gib, cores) = kinds[random.usize(..kinds.len())];
            step.arrivals.push(Share { id, gib, cores });
            present.push(id);
        }
        steps.push(step);
    }
    steps
}

/// No placement of the pods that are there at the end takes fewer cards.
pub fn lower_bound(steps: &[Step]) -> u64 {
    let stays = |share: &&Share| !steps.iter().any(|step| step.departures.contains(&share.id));
    let staying = || steps.iter().flat_map(|step| &step.arrivals).filter(stays);
    let (gib, cores): (u64, u64) = (staying().map(|it| it.gib).sum(), staying().map(|it| it.cores).sum());
    gib.div_ceil(CARD_GIB).max(cores.div_ceil(100))
}
