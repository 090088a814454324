//! Burst and priority: when a process yields to its neighbours.

use super::activity::Peer;
use super::tuning::{BATCH, LINGER, LOW_PRIORITY_QUEUE, MAX_QUEUE, MAX_YIELD, POLL, TICK};
use crate::model::time::Nanos;

/// How long until no more than `queue` is left of the work that ends at `idle_at`.
pub fn wait_for_queue(now: Nanos, idle_at: Nanos, queue: Nanos) -> Option<Nanos> {
    (idle_at > now + queue).then(|| idle_at - now - queue)
}

/// How long a launch that is over the share must wait before it may borrow the card.
pub fn wait_to_borrow(now: Nanos, idle_at: Nanos, cost: Nanos, peers: &[Peer]) -> Option<Nanos> {
    let entitled_until = peers.iter().map(|peer| peer.heading.demand.entitled_until).max().unwrap_or(0);
    // A long kernel would overrun a short gap.
    let gap = (cost.saturating_sub(BATCH) / 2).min(MAX_YIELD);
    // An owner that comes back shares the card with what is queued. With none about, a late wake-up matters more.
    let queue = if peers.iter().any(|peer| peer.is_recent(now)) { BATCH } else { MAX_QUEUE / 4 };
    let for_owners = (entitled_until + gap > now).then(|| (entitled_until + gap - now).clamp(POLL, LINGER));
    for_owners.or(wait_for_queue(now, idle_at, queue))
}

/// Holds a process of low priority back while one of high priority has work.
#[derive(Default)]
pub struct YieldPolicy {
    yielding_since: Option<Nanos>,
    last_yielded: Nanos,
}

impl YieldPolicy {
    /// Until when processes of high priority want the card, if there are any.
    pub fn urgent_until(peers: &[Peer]) -> Option<Nanos> {
        peers.iter().filter_map(|peer| peer.heading.demand.urgent_until).max()
    }

    /// How long a launch must wait, when its process's work ends at `idle_at`.
    pub fn wait(&mut self, now: Nanos, idle_at: Nanos, urgent_until: Nanos) -> Option<Nanos> {
        // Urgent work may be done before it was expected to.
        let for_urgent = (urgent_until > now).then(|| (urgent_until - now).min(POLL));
        let for_queue = |queue| wait_for_queue(now, idle_at, queue);
        if for_urgent.is_none() || now > self.last_yielded + MAX_YIELD {
            self.yielding_since = None;
        }
        self.last_yielded = now;
        match now - *self.yielding_since.get_or_insert(now) {
            ..MAX_YIELD => for_urgent.or(for_queue(LOW_PRIORITY_QUEUE)),
            yielded if yielded < MAX_YIELD + TICK => for_queue(TICK),
            _ => {
                self.yielding_since = None;
                for_urgent
            }
        }
    }
}
