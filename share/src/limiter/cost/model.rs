//! The cost model: a table with one estimate for each kind of launch.

use rustc_hash::FxHashMap;

use super::collective::Collective;
use super::estimate::{CostEstimate, Timing};
use crate::limiter::tuning::{FIRST_GUESS, FIRST_TIMINGS, IN_A_ROW, SHORTEST_SLICE, UNTIMED_LAUNCHES};
use crate::model::time::Nanos;

/// The table is cleared at this size, which bounds the memory of a program whose grids never repeat.
pub const MAX_KEYS: usize = 1 << 16;

/// Identifies a kind of launch. Launches with the same key are expected to take about the same time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LaunchKey {
    /// The handle of the function or the graph.
    pub code: usize,
    /// Tells the launches of one function apart. It comes from `LocalBudget::variant`, and is `None` for a graph.
    pub variant: Option<u64>,
}

#[derive(Default)]
struct Entry {
    estimate: CostEstimate,
    launches: u32,
    last_launched: Nanos,
    /// How many launches have waited for the first timing.
    waits: u32,
}

/// What the model expects of a launch that is about to be made.
#[derive(Clone, Copy)]
pub struct Prediction {
    /// The card time to charge.
    pub cost: Nanos,
    /// The longest that such a launch has run recently.
    pub longest: Nanos,
    /// How much of a batch the launch uses. See [`CostEstimate::weight`].
    pub weight: Nanos,
    /// The latest timing, including any time slices that neighbours had during it.
    pub latest: Nanos,
    pub is_collective: bool,
    /// Whether the figures come from a timing, and not from the first guess.
    pub is_known: bool,
    /// Whether the launch is new or long. Such launches are always timed.
    pub must_time: bool,
    /// Whether a thread may keep the figures in its budget, and use them without asking again.
    pub is_cacheable: bool,
    /// For a long launch, when it last had a clean timing.
    pub clean_at: Option<Nanos>,
}

/// What the model has concluded from one timing.
pub struct Learned {
    /// What the timed launch really cost.
    pub cost: Nanos,
    /// What the next such launch will be charged.
    pub estimate: Nanos,
    /// The part of the timing that was accepted. A very long timing is accepted only in steps.
    pub accepted: Nanos,
    /// `None` unless the kernel is a collective. It is `Some(true)` if this timing is the one that showed that.
    pub is_new_collective: Option<bool>,
}

#[derive(Default)]
pub struct CostModel {
    by_key: FxHashMap<LaunchKey, Entry>,
    /// One estimate for each function. It stands in for a new key until that has timings of its own.
    by_code: FxHashMap<usize, Entry>,
}

impl CostModel {
    pub fn predict(&self, key: LaunchKey) -> Prediction {
        let own = self.by_key.get(&key);
        let (launches, timings) = own.map_or((0, 0), |entry| (entry.launches, entry.estimate.timings));
        let code = self.by_code.get(&key.code);
        let source = own.filter(|_| timings > 0).or(code);
        let estimate = source.map(|entry| &entry.estimate).filter(|estimate| estimate.is_known());
        let longest = estimate.map_or(FIRST_GUESS, CostEstimate::longest);
        // Timing starts with a key's second launch, because many grids are used only once.
        let is_new =
            (1..IN_A_ROW).contains(&launches) || code.is_none_or(|code| code.launches < FIRST_TIMINGS);
        Prediction {
            cost: estimate.map_or(FIRST_GUESS, CostEstimate::cost),
            longest,
            weight: estimate.map_or(FIRST_GUESS, CostEstimate::weight),
            latest: estimate.map_or(0, |estimate| estimate.latest as Nanos),
            is_collective: own.or(code).is_some_and(|entry| entry.estimate.collective.is_detected()),
            is_known: estimate.is_some(),
            must_time: is_new || longest >= SHORTEST_SLICE || estimate.is_none(),
            is_cacheable: timings > 0 && !is_new && longest < SHORTEST_SLICE,
            clean_at: estimate.filter(|it| it.length() >= SHORTEST_SLICE).map(|it| it.clean_at),
        }
    }

    pub fn has_seen(&self, code: usize) -> bool {
        self.by_code.contains_key(&code)
    }

    /// Returns whether a launch should wait for the first timing of its kernel, which `is_timing` says is under way.
    ///
    /// Without an estimate, a tight loop of launches could queue seconds of work. Only the first few launches wait,
    /// because the kernel that is being timed may itself be waiting for a later launch.
    pub fn should_await(&mut self, key: LaunchKey, is_first_ask: bool, is_timing: impl Fn() -> bool) -> bool {
        let is_unknown = |entry: &&mut Entry| !entry.estimate.is_known();
        let of_code = self.by_code.get_mut(&key.code).filter(is_unknown);
        let of_key = self.by_key.get_mut(&key).filter(|entry| entry.launches > UNTIMED_LAUNCHES);
        of_code.or(of_key.filter(is_unknown)).filter(|_| is_timing()).is_some_and(|entry| {
            entry.waits = entry.waits.saturating_add(is_first_ask.into());
            entry.waits <= IN_A_ROW
        })
    }

    /// Counts a launch, and returns when the previous launch with its key was made.
    pub fn note_launch(&mut self, now: Nanos, key: LaunchKey) -> Nanos {
        if self.by_key.len() >= MAX_KEYS {
            self.by_key.clear();
        }
        let code = self.by_code.entry(key.code).or_default();
        code.launches = code.launches.saturating_add(1);
        let entry = self.by_key.entry(key).or_insert_with(|| {
            let mut entry = Entry::default();
            if code.estimate.collective.is_detected() {
                entry.estimate.collective = code.estimate.collective;
            }
            entry
        });
        entry.launches = entry.launches.saturating_add(1);
        std::mem::replace(&mut entry.last_launched, now)
    }

    /// Marks this code as a collective: a kernel that waits on the card for its peers. That wait is never charged.
    pub fn expect_collective(&mut self, code: usize) {
        self.by_code.entry(code).or_default().estimate.collective = Collective::Named;
        let known = self.by_key.iter_mut().filter(|(key, _)| key.code == code);
        known.for_each(|(_, entry)| entry.estimate.collective = Collective::Named);
    }

    /// Updates an estimate with a timing. Returns `None` if the key has been forgotten since the launch.
    pub fn learn(&mut self, now: Nanos, key: LaunchKey, timing: Timing) -> Option<Learned> {
        let estimate = &mut self.by_key.get_mut(&key)?.estimate;
        if !estimate.is_known() {
            let of_code = &mut self.by_code.entry(key.code).or_default().estimate;
            estimate.latest = of_code.latest;
            of_code.learn(now, timing);
        }
        let was_collective = estimate.collective.is_detected();
        let cost = estimate.learn(now, timing);
        let is_new_collective = estimate.collective.is_detected().then_some(!was_collective);
        Some(Learned {
            cost,
            estimate: estimate.cost(),
            accepted: estimate.latest as Nanos,
            is_new_collective,
        })
    }

    /// Records the fraction of a short launch's time that no other launch covered.
    pub fn learn_exclusive(&mut self, key: LaunchKey, fraction: f64) {
        if let Some(entry) = self.by_key.get_mut(&key) {
            entry.estimate.learn_exclusive(fraction);
        }
    }

    /// Forgets estimates whose handles the driver may now reuse for other code.
    pub fn forget(&mut self, is_stale: impl Fn(&LaunchKey) -> bool) {
        for (key, _) in self.by_key.extract_if(|key, _| is_stale(key)) {
            self.by_code.remove(&key.code);
        }
    }
}
