//! The cost model: an estimate for each kind of launch, learned from the launches that are timed.

mod collective;
mod estimate;
mod sampler;
mod timeline;

use collective::Collective;
use estimate::CostEstimate;
pub use estimate::Timing;
use rustc_hash::FxHashMap;
pub use sampler::{Choice, TimingSampler};
pub use timeline::{Ran, Stamps, Timeline};

use super::tuning::{FIRST_GUESS, FIRST_TIMINGS, IN_A_ROW, SHORTEST_SLICE, TIMINGS_KEPT};
use crate::model::time::Nanos;

/// Bounds the memory of a program whose grids never repeat.
pub const MAX_KEYS: usize = 1 << 16;

/// Launches with one key take about as long as each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LaunchKey {
    /// The handle of the function or the graph.
    pub code: usize,
    /// What tells a function's launches apart, from `LocalBudget::variant`. `None` for a graph.
    pub variant: Option<u64>,
}

#[derive(Default)]
struct Entry {
    estimate: CostEstimate,
    launches: u32,
    last_launched: Nanos,
    /// Launches that have waited for the first timing.
    waits: u32,
}

/// What is expected of a launch.
#[derive(Clone, Copy)]
pub struct Quote {
    pub cost: Nanos,
    /// The longest that it has lately run, and the card time that is at stake in that.
    pub longest: Nanos,
    pub weight: Nanos,
    /// Its latest timing, with any neighbours' slices.
    pub latest: Nanos,
    pub is_collective: bool,
    /// Whether there is a timing behind the figures.
    pub is_known: bool,
    /// Whether it is new or long, and so is always timed.
    pub is_due: bool,
    /// Whether a thread may keep the figures.
    pub is_settled: bool,
    /// For a long launch, when it last had a clean timing.
    pub clean_at: Option<Nanos>,
}

/// What a timing has taught.
pub struct Lesson {
    pub cost: Nanos,
    pub estimate: Nanos,
    /// As much of the timing as was believed.
    pub believed: Nanos,
    /// For a collective, whether this timing is the one that gave it away.
    pub is_new_collective: Option<bool>,
}

#[derive(Default)]
pub struct CostModel {
    by_key: FxHashMap<LaunchKey, Entry>,
    /// Serves a new key until that has timings of its own.
    by_code: FxHashMap<usize, Entry>,
}

impl CostModel {
    pub fn quote(&self, key: LaunchKey) -> Quote {
        let own = self.by_key.get(&key);
        let (launches, timings) = own.map_or((0, 0), |entry| (entry.launches, entry.estimate.timings));
        let code = self.by_code.get(&key.code);
        let source = own.filter(|_| timings > 0).or(code);
        let estimate = source.map(|entry| &entry.estimate).filter(|estimate| estimate.is_known());
        let longest = estimate.map_or(FIRST_GUESS, CostEstimate::longest);
        // A grid that is seen only once is not worth a timing of its own.
        let is_new =
            (1..IN_A_ROW).contains(&launches) || code.is_none_or(|code| code.launches < FIRST_TIMINGS);
        Quote {
            cost: estimate.map_or(FIRST_GUESS, CostEstimate::cost),
            longest,
            weight: estimate.map_or(FIRST_GUESS, CostEstimate::weight),
            latest: estimate.map_or(0, |estimate| estimate.latest as Nanos),
            is_collective: own.or(code).is_some_and(|entry| entry.estimate.collective.is_believed()),
            is_known: estimate.is_some(),
            is_due: is_new || longest >= SHORTEST_SLICE || estimate.is_none(),
            is_settled: timings > 0 && !is_new && longest < SHORTEST_SLICE,
            clean_at: estimate.filter(|it| it.length() >= SHORTEST_SLICE).map(|it| it.clean_at),
        }
    }

    pub fn has_seen(&self, code: usize) -> bool {
        self.by_code.contains_key(&code)
    }

    /// Whether a launch should wait for a timing that is under way. Without an estimate, a flood would queue
    /// seconds of work. Only a few launches wait, in case the kernel is itself waiting for them.
    pub fn should_await(&mut self, key: LaunchKey, is_first_ask: bool, is_timing: impl Fn() -> bool) -> bool {
        let is_flooding = |entry: &&mut Entry| entry.launches as usize > TIMINGS_KEPT;
        let entry = (self.by_code.get_mut(&key.code).filter(|entry| !entry.estimate.is_known())).or(self
            .by_key
            .get_mut(&key)
            .filter(is_flooding)
            .filter(|entry| !entry.estimate.is_known()));
        entry.filter(|_| is_timing()).is_some_and(|entry| {
            entry.waits = entry.waits.saturating_add(is_first_ask.into());
            entry.waits <= IN_A_ROW
        })
    }

    /// Counts a launch, and says when the last with its key was.
    pub fn note_launch(&mut self, now: Nanos, key: LaunchKey) -> Nanos {
        if self.by_key.len() >= MAX_KEYS {
            self.by_key.clear();
        }
        let code = self.by_code.entry(key.code).or_default();
        code.launches = code.launches.saturating_add(1);
        let entry = self.by_key.entry(key).or_insert_with(|| {
            let mut entry = Entry::default();
            if code.estimate.collective.is_believed() {
                entry.estimate.collective = code.estimate.collective;
            }
            entry
        });
        entry.launches = entry.launches.saturating_add(1);
        std::mem::replace(&mut entry.last_launched, now)
    }

    /// Says that this code waits on the card for its peers. That wait is never charged.
    pub fn expect_collective(&mut self, code: usize) {
        self.by_code.entry(code).or_default().estimate.collective = Collective::Named;
        let known = self.by_key.iter_mut().filter(|(key, _)| key.code == code);
        known.for_each(|(_, entry)| entry.estimate.collective = Collective::Named);
    }

    /// `None` if the key has been forgotten since its launch.
    pub fn learn(&mut self, now: Nanos, key: LaunchKey, timing: Timing) -> Option<Lesson> {
        let estimate = &mut self.by_key.get_mut(&key)?.estimate;
        if !estimate.is_known() {
            let of_code = &mut self.by_code.entry(key.code).or_default().estimate;
            estimate.latest = of_code.latest;
            of_code.learn(now, timing);
        }
        let was_collective = estimate.collective.is_believed();
        let cost = estimate.learn(now, timing);
        let is_new_collective = estimate.collective.is_believed().then_some(!was_collective);
        Some(Lesson {
            cost,
            estimate: estimate.cost(),
            believed: estimate.latest as Nanos,
            is_new_collective,
        })
    }

    /// Forgets estimates whose handles the driver may now give to other code.
    pub fn forget(&mut self, is_stale: impl Fn(&LaunchKey) -> bool) {
        for (key, _) in self.by_key.extract_if(|key, _| is_stale(key)) {
            self.by_code.remove(&key.code);
        }
    }
}
