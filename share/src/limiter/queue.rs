//! Tracks the work that a process has queued on the card: its timed launches, and when all its work should end.
//!
//! The end is predicted from the estimates, and corrected each time that a timing finishes.

use std::collections::VecDeque;

use super::cost::LaunchKey;
use super::tuning::LINGER;
use crate::model::time::Nanos;

/// The most timings that can be under way, which bounds the events that a process holds.
const MAX_PENDING: usize = 512;

/// Identifies a launch that is being timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimingId(u64);

/// What was known about a timed launch when it was made.
#[derive(Clone, Copy, Debug, Default)]
pub struct TimedLaunch {
    pub key: LaunchKey,
    pub stream: u64,
    pub launched: Nanos,
    /// When the process's current stretch of unbroken work began.
    pub busy_since: Nanos,
    /// When the previous stretch of work began, if this launch follows it closely.
    pub follows: Nanos,
    /// What it was charged when it was launched.
    pub charged: Nanos,
    /// These three are from the launch's `Prediction`.
    pub longest: Nanos,
    pub is_known: bool,
    pub is_collective: bool,
    /// Whether it may outlast a time slice.
    pub is_long: bool,
    /// Whether it is timed only to show what later launches overlap, or when the queue ends. It updates no estimate.
    pub is_lead_in: bool,
    /// Whether the process was throttled since the previous launch with this key.
    pub was_throttled: bool,
    /// Its entry in the activity record, which shims of the first release read.
    pub entry: Option<u64>,
}

struct Pending {
    id: TimingId,
    launch: TimedLaunch,
    /// The value of `Queue::work` just after this launch.
    work_so_far: Nanos,
}

#[derive(Default)]
pub struct Queue {
    /// The timings that have not finished, in the order of their launch.
    pending: VecDeque<Pending>,
    /// The ID of the newest timed launch that is known to have ended. Older ones may still run on other streams.
    newest_ended: u64,
    /// When that launch ended, and the value of `work` just after it was launched.
    last_end: (Nanos, Nanos),
    /// How many timings have been made, which is also the newest one's ID.
    made: u64,
    /// The sum of the estimates of all launches so far.
    work: Nanos,
    /// The part of `work` that is known to have ended.
    ended_work: Nanos,
    pub busy_since: Nanos,
    expected_idle_at: Nanos,
    /// When the last launch would end if nothing were queued before it.
    earliest_idle_at: Nanos,
}

impl Queue {
    pub fn expected_idle_at(&self) -> Nanos {
        self.expected_idle_at
    }

    /// Returns the estimated work that is still on the card.
    pub fn remaining(&self, now: Nanos) -> Nanos {
        self.expected_idle_at.saturating_sub(now)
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

    /// Adds the time that the card takes to switch to this process, if the process has no work queued.
    pub fn add_switch(&mut self, now: Nanos) {
        if self.expected_idle_at < now {
            self.add_work(now, LINGER / 2);
        }
    }

    /// Returns whether the queued work has been seen to end, and is not merely expected to have ended.
    pub fn has_ended(&self) -> bool {
        self.ended_work == self.work
    }

    /// Notes that the work just added is being timed.
    pub fn add_timed(&mut self, launch: TimedLaunch) -> TimingId {
        self.made += 1;
        self.pending.push_back(Pending { id: TimingId(self.made), launch, work_so_far: self.work });
        TimingId(self.made)
    }

    /// Adds a marker: a pair of events behind all the queued work, with no launch between them.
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

    /// Returns when the oldest unfinished launch that may be long was made.
    pub fn oldest_long_launch(&self) -> Option<Nanos> {
        let may_be_long = |launch: &&TimedLaunch| (launch.is_long || !launch.is_known) && !launch.is_lead_in;
        self.pending.iter().map(|pending| &pending.launch).find(may_be_long).map(|launch| launch.launched)
    }

    /// Returns the total length of the timed launches that wait on a stream behind its first.
    ///
    /// It can be far more than their charges, because launches that overlap are charged less than their length.
    pub fn backlog_on(&self, stream: u64) -> Nanos {
        let launches = self.pending.iter().map(|pending| &pending.launch);
        launches.filter(|launch| launch.stream == stream).skip(1).map(|launch| launch.longest).sum()
    }

    /// Returns the oldest timed launch that no newer one has overtaken, and the work that is queued behind it.
    pub fn head(&self) -> Option<(&TimedLaunch, Nanos)> {
        let oldest = self.pending.get(self.pending.partition_point(|it| it.id.0 <= self.newest_ended))?;
        Some((&oldest.launch, self.work - oldest.work_so_far))
    }

    /// Returns how much later than expected a timed launch began, and the estimated work of the untimed launches just
    /// before it.
    pub fn lateness(&self, id: TimingId, began: Nanos) -> (Nanos, Nanos) {
        let Ok(position) = self.pending.binary_search_by_key(&id.0, |pending| pending.id.0) else {
            return (0, 0);
        };
        let (Pending { launch, work_so_far, .. }, (last_ended, last_work)) =
            (&self.pending[position], self.last_end);
        let untimed = work_so_far.saturating_sub(last_work + launch.charged);
        (began.saturating_sub(launch.launched.max(last_ended + untimed)), untimed)
    }

    /// Removes a timed launch. If its end is known, the end of the queue is predicted again from there.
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

    /// Notes that the remaining timings were still unfinished at `now`, so the queue cannot end before the work
    /// behind them has run.
    pub fn note_unfinished(&mut self, now: Nanos) {
        if let Some((_, behind)) = self.head() {
            self.expected_idle_at = self.expected_idle_at.max(now + behind);
        }
    }

    /// Notes that all the work has ended, because the program has returned from waiting for it.
    pub fn note_ended(&mut self, now: Nanos) {
        (self.expected_idle_at, self.ended_work) = (now, self.work);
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
}
