//! Detects a *collective*: a kernel that spins until its peer on another card has started, as NCCL's kernels do.
//!
//! The spin must not be charged. Otherwise the process would be throttled, its peer would spin longer and be
//! throttled in turn, and the waits would grow without end. That growth is also how an unnamed collective is
//! detected: its long timings keep doubling, and it is short whenever its own process was throttled and so arrived
//! last.

use crate::limiter::tuning::{
    GROWTH_FACTOR, IN_A_ROW, MAX_WAIT, ROUND, SHORTEST_SLICE, SPREAD, TIMINGS_KEPT,
};

#[derive(Clone, Copy, Debug)]
pub enum Collective {
    /// Not a collective so far. It counts the long timings in a row that each doubled the one before.
    Undetected { doublings: u32, last_long: f64 },
    /// The pattern has been seen. It can occur by chance, so launches that follow a throttle are checked to be short.
    Suspected { checked: usize, long: usize },
    /// The kernel's name shows that it is a collective.
    Named,
}

impl Default for Collective {
    fn default() -> Self {
        Self::Undetected { doublings: 0, last_long: 0.0 }
    }
}

impl Collective {
    pub fn is_detected(self) -> bool {
        !matches!(self, Self::Undetected { .. })
    }

    pub fn observe(&mut self, length: f64, shortest: f64, was_throttled: bool) {
        let is_long = length > GROWTH_FACTOR * shortest + SHORTEST_SLICE as f64;
        let is_shortest = length < shortest * (1.0 + SPREAD);
        *self = match *self {
            Self::Undetected { doublings, last_long } if is_long && 2.0 * length > last_long => {
                let has_doubled = length > 2.0 * last_long || length >= MAX_WAIT as f64;
                Self::Undetected { doublings: if has_doubled { doublings + 1 } else { 0 }, last_long: length }
            }
            Self::Undetected { doublings: IN_A_ROW.., last_long }
                if was_throttled && is_shortest && last_long > ROUND as f64 =>
            {
                Self::Suspected { checked: 0, long: 0 }
            }
            Self::Suspected { checked: TIMINGS_KEPT, long } if 2 * long > TIMINGS_KEPT => Self::default(),
            Self::Suspected { checked: TIMINGS_KEPT, .. } => Self::Suspected { checked: 0, long: 0 },
            Self::Suspected { checked, long } if was_throttled => {
                Self::Suspected { checked: checked + 1, long: long + usize::from(is_long) }
            }
            unchanged => unchanged,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_timings_that_keep_doubling_are_taken_for_a_collective() {
        for (milliseconds, is_detected) in [([10.0, 25.0, 60.0, 130.0], true), ([130.0; 4], false)] {
            let mut collective = Collective::default();
            milliseconds.iter().for_each(|length| collective.observe(length * 1e6, 1e6, false));
            collective.observe(1e6, 1e6, true);
            assert_eq!(collective.is_detected(), is_detected, "{milliseconds:?}");
        }
    }
}
