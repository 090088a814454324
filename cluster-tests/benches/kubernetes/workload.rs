//! Generates the packing benchmark's workload: pods with mixed shares that arrive and leave at random.

/// Each card has this much usable memory.
pub const CARD_GIB: u64 = 80;

/// Lists the kinds of share, each as its GiB, its cores, and the percentage of pods that have it.
const MIX: [(u64, u64, usize); 7] =
    [(4, 5, 20), (8, 10, 25), (12, 20, 15), (20, 25, 18), (30, 30, 8), (40, 50, 9), (80, 100, 5)];

/// Describes the share of the pod `id`.
#[derive(Clone, Copy)]
pub struct Share {
    pub id: usize,
    pub gib: u64,
    pub cores: u64,
}

/// Holds the IDs of some pods that leave, and the pods that arrive after them.
#[derive(Default)]
pub struct Step {
    pub departures: Vec<usize>,
    pub arrivals: Vec<Share>,
}

/// Returns steps in which pods arrive `burst` at a time.
///
/// The cluster first fills to `population`. Then `turnover` pods, chosen at random, are replaced by new ones.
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

/// Returns a number of cards below which no placement can hold the pods that remain at the end.
pub fn lower_bound(steps: &[Step]) -> u64 {
    let stays = |share: &&Share| !steps.iter().any(|step| step.departures.contains(&share.id));
    let staying = || steps.iter().flat_map(|step| &step.arrivals).filter(stays);
    let (gib, cores): (u64, u64) =
        (staying().map(|share| share.gib).sum(), staying().map(|share| share.cores).sum());
    gib.div_ceil(CARD_GIB).max(cores.div_ceil(100))
}
