//! Quality of service (QoS): when a bursting or low-priority process must yield the card to its neighbours.

use super::activity::Peer;
use super::tuning::{BATCH, LINGER, LONE_BURST_QUEUE, LOW_PRIORITY_QUEUE, MAX_YIELD, POLL, TICK};
use crate::model::time::Nanos;

/// Returns how long it takes until at most `queue` is left of the work that ends at `idle_at`.
pub fn wait_for_queue(now: Nanos, idle_at: Nanos, queue: Nanos) -> Option<Nanos> {
    (idle_at > now + queue).then(|| idle_at - now - queue)
}

/// Returns how long a bursting launch must wait. It may borrow the card only while no neighbour has work within its
/// own share.
pub fn wait_to_borrow(now: Nanos, idle_at: Nanos, cost: Nanos, peers: &[Peer]) -> Option<Nanos> {
    let entitled_until = peers.iter().map(|peer| peer.heading.demand.entitled_until).max().unwrap_or(0);
    // A long kernel would overrun a short gap in a neighbour's work, so it waits for a gap of half its length.
    let gap = (cost.saturating_sub(BATCH) / 2).min(MAX_YIELD);
    // A neighbour that resumes must share the card with what is already queued, so the queue is kept short. With no
    // neighbour, a longer queue keeps the card busy when a sleep ends late.
    let queue = if peers.iter().any(|peer| peer.is_recent(now)) { BATCH } else { LONE_BURST_QUEUE };
    let for_entitled = (entitled_until + gap > now).then(|| (entitled_until + gap - now).clamp(POLL, LINGER));
    for_entitled.or(wait_for_queue(now, idle_at, queue))
}

/// Holds a process of low priority back while one of high priority has work.
#[derive(Default)]
pub struct YieldPolicy {
    yielding_since: Option<Nanos>,
    last_yielded: Nanos,
    /// The end of the short run that keeps the process from starving.
    runs_until: Nanos,
}

impl YieldPolicy {
    /// Returns until when neighbours of high priority want the card, or `None` if there is no such neighbour.
    pub fn urgent_until(peers: &[Peer]) -> Option<Nanos> {
        peers.iter().filter_map(|peer| peer.heading.demand.urgent_until).max()
    }

    /// Returns how long a launch must wait. `idle_at` is when the process's own queued work ends.
    pub fn wait(&mut self, now: Nanos, idle_at: Nanos, urgent_until: Nanos) -> Option<Nanos> {
        // High-priority work may end earlier than expected, so the launch asks again soon.
        let for_urgent = (urgent_until > now).then(|| (urgent_until - now).min(POLL));
        let for_queue = |queue| wait_for_queue(now, idle_at, queue);
        if for_urgent.is_none() || now > self.last_yielded + MAX_YIELD {
            self.yielding_since = None;
        }
        self.last_yielded = now;
        // The run is timed from when the process notices that it is due, so a late wake-up does not lose it.
        if now >= *self.yielding_since.get_or_insert(now) + MAX_YIELD {
            self.runs_until = now + TICK;
            self.yielding_since = Some(self.runs_until);
        }
        if now < self.runs_until { for_queue(TICK) } else { for_urgent.or(for_queue(LOW_PRIORITY_QUEUE)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::time::MILLISECOND;

    /// Returns the milliseconds, of those at which it asks, at which a launch may go beside endless urgent work.
    fn goes_at(asks: impl Iterator<Item = u64>) -> Vec<u64> {
        let mut policy = YieldPolicy::default();
        asks.filter(|at| policy.wait(at * MILLISECOND, 0, Nanos::MAX).is_none()).collect()
    }

    #[test]
    fn low_priority_runs_for_a_tick_after_each_200_ms_of_yielding() {
        assert_eq!(goes_at((0..500).step_by(5)), [200, 205, 410, 415]);
    }

    #[test]
    fn a_thread_that_wakes_late_does_not_lose_its_run() {
        assert_eq!(goes_at([0, 100, 190, 230, 235, 245].into_iter()), [230, 235]);
    }
}
