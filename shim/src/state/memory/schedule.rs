//! Decides when a recount is worth its cost. It reads no clock and calls no driver: `ops::accounting::recount` does.
//!
//! A recount asks NVML what this process holds. That query is slow, and it stalls every process on the card. CUDA's
//! usage for the whole card is cheap, so the schedule watches the *gap* between that usage and the process's own
//! allocations. While the gap stays the same, the process has taken nothing past the hooks, unless another process
//! happened to free exactly as much.

use aliquot_share::Bytes;
use aliquot_share::time::{MILLISECOND, Nanos, SECOND};

/// A tenant with less room than this always recounts.
const LITTLE_ROOM: u64 = 32 << 20;
/// A recount is trusted for this long, which bounds how long another process's free can hide growth.
const MAX_AGE: Nanos = SECOND;
/// This many first uses of code in a row are recounted at once. Most programs have fewer at a time.
const BURST: u64 = 16;
/// After the burst, one first use is recounted in each interval of this length.
const INTERVAL: Nanos = 100 * MILLISECOND;

/// Says what must have been counted by the time that a call returns.
#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    /// Everything that the process holds must be counted.
    Everything,
    /// Everything that this call took must be counted.
    ThisCall,
    /// Only growth that is large compared with the room must be counted.
    Large,
}

/// Says when to recount.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recount {
    Needless,
    Later,
    Now,
}

/// Holds the history from which one account's recounts are decided.
#[derive(Default)]
pub struct RecountSchedule {
    /// Whether a recount has been deferred.
    pub is_due: bool,
    /// The gap at the last recount, and the time of that recount.
    last_recount: Option<(i64, Nanos)>,
    /// The gap when it was last observed, whether or not a recount followed.
    last_gap: i64,
    /// Acts as a token bucket for first uses: each one that is recounted at once moves this on by an interval.
    spent_until: Nanos,
}

impl RecountSchedule {
    /// Decides when to recount, given the present `gap` and the tenant's `room`.
    pub fn decide(&mut self, gap: i64, room: Bytes, urgency: Urgency, now: Nanos) -> Recount {
        let has_moved = self.observe(gap);
        let is_trusted = |&(_, at): &(i64, Nanos)| now < at + MAX_AGE && room.0 >= LITTLE_ROOM;
        let Some((counted_gap, _)) = self.last_recount.filter(is_trusted) else { return Recount::Now };
        match gap.abs_diff(counted_gap) {
            0 => Recount::Needless,
            drift if urgency == Urgency::Everything || drift > room.0 / 4 => Recount::Now,
            _ if self.is_due && !has_moved => Recount::Later,
            _ if urgency == Urgency::ThisCall => Recount::Now,
            _ if self.spent_until > now + (BURST - 1) * INTERVAL => Recount::Later,
            _ => {
                self.spent_until = self.spent_until.max(now) + INTERVAL;
                Recount::Now
            }
        }
    }

    /// Records the present gap, and returns whether it has changed since it was last observed.
    pub fn observe(&mut self, gap: i64) -> bool {
        std::mem::replace(&mut self.last_gap, gap) != gap
    }

    /// Records the gap that a recount has left.
    pub fn note_recount(&mut self, gap: i64, now: Nanos) {
        self.last_recount = Some((gap, now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOM: Bytes = Bytes::from_mib(1024);

    fn just_recounted() -> RecountSchedule {
        RecountSchedule { last_recount: Some((0, 0)), ..RecountSchedule::default() }
    }

    #[test]
    fn an_unchanged_gap_is_trusted_only_for_a_while_and_with_room_to_spare() {
        assert_eq!(just_recounted().decide(0, ROOM, Urgency::ThisCall, 1), Recount::Needless);
        assert_eq!(just_recounted().decide(0, ROOM, Urgency::Large, MAX_AGE), Recount::Now);
        assert_eq!(just_recounted().decide(0, Bytes(LITTLE_ROOM - 1), Urgency::Large, 1), Recount::Now);
        assert_eq!(RecountSchedule::default().decide(0, ROOM, Urgency::Large, 1), Recount::Now);
    }

    #[test]
    fn a_deferred_recount_waits_until_a_call_takes_memory_or_asks_how_much_is_free() {
        let mut schedule = RecountSchedule { last_gap: 5, is_due: true, ..just_recounted() };
        assert_eq!(schedule.decide(5, ROOM, Urgency::ThisCall, 1), Recount::Later);
        assert_eq!(schedule.decide(5, ROOM, Urgency::Everything, 1), Recount::Now);
        assert_eq!(schedule.decide(6, ROOM, Urgency::ThisCall, 1), Recount::Now);
    }

    #[test]
    fn only_small_changes_after_a_burst_are_deferred() {
        let mut schedule = just_recounted();
        let decisions = [(); 100].map(|()| schedule.decide(2 << 20, ROOM, Urgency::Large, 1));
        assert_eq!(decisions.iter().position(|&recount| recount == Recount::Later), Some(BURST as usize));
        for large in [257 << 20, -257 << 20] {
            assert_eq!(schedule.decide(large, ROOM, Urgency::Large, 1), Recount::Now);
        }
        assert_eq!(schedule.decide(2 << 20, ROOM, Urgency::ThisCall, 1), Recount::Now);
        assert_eq!(
            [(); 2].map(|()| schedule.decide(1, ROOM, Urgency::Large, 1 + INTERVAL)),
            [Recount::Now, Recount::Later]
        );
    }
}
