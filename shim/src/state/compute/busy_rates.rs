//! Turns the tenant's counter of busy time into the percentage that `ops::view` shows as its utilisation.

use aliquot_share::ledger::{CardId, MAX_CARDS};
use aliquot_share::time::{MILLISECOND, Nanos};

use crate::base::clock;
use crate::base::lock::{Leaf, Mutex};

/// This is about one of NVML's sampling periods. The counter rises in steps, so a shorter window would be noisy.
const SHORTEST_WINDOW: Nanos = 200 * MILLISECOND;

/// Holds a reading of the counter, and the percentage in the window that the reading ended.
#[derive(Clone, Copy)]
struct Reading {
    at: Nanos,
    busy: Nanos,
    percent: u32,
}

impl Reading {
    /// Returns the next reading, or this one again if the window would be too short.
    fn followed_by(self, at: Nanos, busy: Nanos) -> Self {
        let window = at.saturating_sub(self.at);
        if window < SHORTEST_WINDOW {
            return self;
        }
        let percent = (busy.saturating_sub(self.busy).min(window) * 100 + window / 2) / window;
        Self { at, busy, percent: percent as u32 }
    }
}

/// Holds this process's last reading for each card.
#[derive(Default)]
pub struct BusyRates([Mutex<Leaf, Option<Reading>>; MAX_CARDS]);

impl BusyRates {
    /// Returns the percentage of time for which the tenant was busy since the last call. `busy` reads the counter.
    /// The first call waits for one window, because `nvidia-smi` asks only once.
    pub fn percent(&self, card: CardId, busy: impl Fn() -> Nanos) -> u32 {
        let mut last = self.0[card.index()].lock();
        let before = last.unwrap_or_else(|| {
            let first = Reading { at: clock::now(), busy: busy(), percent: 0 };
            clock::sleep(SHORTEST_WINDOW);
            first
        });
        last.insert(before.followed_by(clock::now(), busy())).percent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_percentage_changes_only_after_a_whole_window() {
        let first = Reading { at: 0, busy: 500, percent: 7 };
        assert_eq!(first.followed_by(SHORTEST_WINDOW - 1, 900).percent, 7);
        let percent = |busy| first.followed_by(SHORTEST_WINDOW, busy).percent;
        assert_eq!([500 + SHORTEST_WINDOW / 4, 0, u64::MAX].map(percent), [25, 0, 100]);
    }
}
