//! What a process has on the card: its timed launches, and when all its work should end.

use std::collections::VecDeque;

use super::activity::Span;
use super::cost::LaunchKey;
use super::tuning::{LINGER, TIMED_RUN};
use crate::model::time::Nanos;

/// Bounds the events that a process holds.
const MAX_PENDING: usize = 512;

/// Names a launch that is being timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimingId(u64);

#[derive(Clone, Copy, Debug, Default)]
pub struct TimedLaunch {
    pub key: LaunchKey,
    pub launched: Nanos,
    /// Since when the process had had work without a break.
    pub busy_since: Nanos,
    /// The same for the work before it.
    pub follows: Nanos,
    /// The estimate that it was charged at.
    pub charged: Nanos,
    pub is_known: bool,
    pub is_long: bool,
    pub is_collective: bool,
    /// It teaches no estimate. It is timed to show what later launches overlap, or when the queue ends.
    pub is_lead_in: bool,
    pub was_throttled: bool,
    /// Its entry in the notice, for libraries of the first release.
    pub entry: Option<u64>,
}

struct Pending {
    id: TimingId,
    launch: TimedLaunch,
    work_so_far: Nanos,
}

#[derive(Default)]
pub struct Queue {
    /// In the order of their launch.
    pending: VecDeque<Pending>,
    /// The last timed launch that is known to have ended. Earlier ones may go on, on other streams.
    newest_ended: u64,
    /// When it ended, and the work up to it.
    last_end: (Nanos, Nanos),
    made: u64,
    /// The estimates of all launches, added up.
    work: Nanos,
    /// The same for those that are known to have ended.
    ended_work: Nanos,
    pub busy_since: Nanos,
    expected_idle_at: Nanos,
    /// When the last launch would end if nothing were queued before it.
    earliest_idle_at: Nanos,
    /// The spans of the latest timed launches, merged and in order.
    covered: Vec<Span>,
}

impl Queue {
    pub fn expected_idle_at(&self) -> Nanos {
        self.expected_idle_at
    }

    /// Adds work that was launched at `when`, or from then on.
    pub fn add_work(&mut self, when: Nanos, cost: Nanos) {
        self.work += cost;
        if when > self.expected_idle_at && self.pending.is_empty() {
            self.busy_since = when;
        }
        self.expected_idle_at = self.expected_idle_at.max(when) + cost;
        self.earliest_idle_at = when + cost;
    }

    /// For work that must first wait for the card to switch to its process.
    pub fn add_switch(&mut self, now: Nanos) {
        if self.expected_idle_at < now {
            self.add_work(now, LINGER / 2);
        }
    }

    /// Whether the end of the queued work has been seen, and is not only expected.
    pub fn has_ended(&self) -> bool {
        self.ended_work == self.work
    }

    /// Notes that the work just added is being timed.
    pub fn add_timed(&mut self, launch: TimedLaunch) -> TimingId {
        self.made += 1;
        self.pending.push_back(Pending { id: TimingId(self.made), launch, work_so_far: self.work });
        TimingId(self.made)
    }

    /// Adds a timing of nothing, behind all the work.
    pub fn add_marker(&mut self, now: Nanos, key: LaunchKey) -> TimingId {
        self.add_timed(TimedLaunch {
            key,
            launched: now,
            is_known: true,
            is_long: true,
            is_lead_in: true,
            ..Default::default()
        })
    }

    pub fn ends_with_a_timing(&self) -> bool {
        self.has_ended() || self.pending.back().is_some_and(|last| last.work_so_far == self.work)
    }

    pub fn has_room(&self) -> bool {
        self.pending.len() < MAX_PENDING
    }

    pub fn is_timing(&self, is_meant: impl Fn(&TimedLaunch) -> bool) -> bool {
        self.pending.iter().any(|pending| is_meant(&pending.launch))
    }

    /// The oldest timed launch that nothing is known to have overtaken, and the work that is queued behind it.
    pub fn head(&self) -> Option<(&TimedLaunch, Nanos)> {
        let oldest = self.pending.get(self.pending.partition_point(|it| it.id.0 <= self.newest_ended))?;
        Some((&oldest.launch, self.work - oldest.work_so_far))
    }

    /// How much later than expected a timed launch began, and the estimated work since the timed one before it.
    pub fn lateness(&self, id: TimingId, began: Nanos) -> (Nanos, Nanos) {
        let Ok(position) = self.pending.binary_search_by_key(&id.0, |pending| pending.id.0) else {
            return (0, 0);
        };
        let (Pending { launch, work_so_far, .. }, (last_ended, last_work)) =
            (&self.pending[position], self.last_end);
        let untimed = work_so_far.saturating_sub(last_work + launch.charged);
        (began.saturating_sub(launch.launched.max(last_ended + untimed)), untimed)
    }

    /// Removes a timed launch. If it is known when that `ended`, the rest of the queue is timed from there.
    pub fn finish(&mut self, id: TimingId, ended: Option<Nanos>) -> Option<TimedLaunch> {
        let position = self.pending.binary_search_by_key(&id.0, |pending| pending.id.0).ok()?;
        let Pending { launch, work_so_far, .. } = self.pending.remove(position)?;
        if let Some(ended) = ended.filter(|_| id.0 > self.newest_ended) {
            self.expected_idle_at = match self.work - work_so_far {
                0 => ended,
                behind => self.earliest_idle_at.max(ended + behind),
            };
            (self.newest_ended, self.ended_work) = (id.0, work_so_far);
            self.last_end = (ended, work_so_far);
        }
        Some(launch)
    }

    /// For when the driver has just been asked about every timing.
    pub fn note_unfinished(&mut self, now: Nanos) {
        if let Some((_, behind)) = self.head() {
            self.expected_idle_at = self.expected_idle_at.max(now + behind);
        }
    }

    /// For when the program has waited for all its work.
    pub fn note_ended(&mut self, now: Nanos) {
        (self.expected_idle_at, self.ended_work) = (now, self.work);
    }

    /// Adds a timed launch's span, and gives the part of it that no other covers.
    pub fn cover(&mut self, (began, ended): Span) -> f64 {
        let (mut merged, mut overlap) = ((began, ended), 0);
        for other in self.covered.extract_if(.., |other| other.0 < ended && began < other.1) {
            overlap += other.1.min(ended) - other.0.max(began);
            merged = (merged.0.min(other.0), merged.1.max(other.1));
        }
        self.covered.insert(self.covered.partition_point(|other| *other < merged), merged);
        self.covered.drain(..self.covered.len().saturating_sub(TIMED_RUN as usize));
        1.0 - overlap as f64 / (ended - began).max(1) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add_timed(queue: &mut Queue, cost: Nanos) -> TimingId {
        queue.add_work(0, cost);
        queue.add_timed(TimedLaunch { charged: cost, ..Default::default() })
    }

    #[test]
    fn work_that_has_overtaken_a_stalled_launch_is_not_queued() {
        let mut queue = Queue::default();
        let [_stalled, overtaking, ..] = [10; 4].map(|cost| add_timed(&mut queue, cost));
        assert_eq!((queue.head().unwrap().1, queue.expected_idle_at()), (30, 40));
        queue.finish(overtaking, Some(15));
        assert_eq!((queue.head().unwrap().1, queue.expected_idle_at()), (10, 35));
        queue.note_unfinished(100);
        assert_eq!(queue.expected_idle_at(), 110);
    }

    #[test]
    fn time_on_several_streams_counts_once_in_any_order() {
        let mut queue = Queue::default();
        let spans = [(90, 100), (0, 100), (50, 150), (150, 160)];
        assert_eq!(spans.map(|span| queue.cover(span)), [1.0, 0.9, 0.5, 1.0]);
    }
}
