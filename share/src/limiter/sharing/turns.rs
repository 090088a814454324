//! Greedy processes take turns on the card, in the order in which they asked.
//!
//! Without turns, the card would give them equal time slices whatever their shares, lose time to a switch at every
//! slice, and never allow a clean timing. The length of a turn is the share's fraction of a round. If the card cannot
//! serve all the shares, all therefore fall short in proportion. A process that is under its share never waits.

use crate::limiter::activity::{Activity, Claim, Peer};
use crate::limiter::tuning::{BATCH, GREEDY_IDLE, LINGER, POLL, ROUND};
use crate::model::time::Nanos;

#[derive(Default)]
pub struct Turns {
    /// Whether the process would use all of the card if it could.
    is_greedy: bool,
    /// The card time that is left of its turn, and when the turn ends even if that is unused.
    left: i64,
    ends_at: Nanos,
    /// Since `window_start`, the time for which it has had no work, and for which it has waited for the limiter.
    window_start: Nanos,
    idle: Nanos,
    throttled: Nanos,
    is_never_idle: bool,
    /// The card time launched since `window_start`.
    launched: Nanos,
    /// The fraction of a card that the process would use if it were alone.
    pub demand: f64,
    /// When the program last returned from a wait for the card.
    synchronized_at: Nanos,
}

impl Turns {
    /// Returns the length of a round. Launches cannot be cut short, so each process's longest launch is added.
    pub fn round(own_longest: Nanos, now: Nanos, peers: &[Peer]) -> Nanos {
        let recent = peers.iter().filter(|peer| peer.is_recent(now));
        ROUND + own_longest + recent.map(|peer| peer.activity.longest_launch).sum::<Nanos>()
    }

    pub fn is_greedy(&self) -> bool {
        self.is_greedy
    }

    /// Returns whether the process leaves almost no gaps in its work. Only then does it keep the card between
    /// launches.
    pub fn is_never_idle(&self) -> bool {
        self.is_never_idle
    }

    pub fn is_over(&self, now: Nanos) -> bool {
        self.is_greedy && (self.left <= 0 || now > self.ends_at)
    }

    pub fn note_out_of_tokens(&mut self) {
        self.is_greedy = true;
    }

    pub fn note_throttled(&mut self, length: Nanos) {
        self.throttled += length;
    }

    pub fn note_synchronized(&mut self, now: Nanos) {
        self.synchronized_at = now;
    }

    /// Updates the idle time at a new launch. `idle_at` is when the process's earlier work should have ended.
    ///
    /// Running out of tokens is not the only sign of a greedy process. One that loses a context switch at every
    /// kernel never runs out, and can be recognised only by never being idle.
    pub fn observe(&mut self, now: Nanos, idle_at: Nanos) {
        let idle = now.saturating_sub(idle_at.max(self.synchronized_at));
        self.idle += idle;
        let running = now.saturating_sub(self.window_start).saturating_sub(self.throttled);
        if running > ROUND {
            self.is_never_idle = (self.idle as f64) < GREEDY_IDLE * running as f64;
            let launched = std::mem::take(&mut self.launched);
            self.demand = launched as f64 / (launched + self.idle).max(1) as f64;
            (self.window_start, self.idle, self.throttled) = (now, 0, 0);
        }
        self.is_greedy = self.is_never_idle || self.is_greedy && idle <= LINGER;
    }

    /// Starts a turn. An overrun of the previous turn is subtracted from it.
    pub fn begin(&mut self, length: Nanos, ends_at: Nanos) {
        self.ends_at = ends_at;
        self.left = (self.left + length as i64).clamp(0, length as i64);
    }

    pub fn spend(&mut self, cost: Nanos) {
        self.launched += cost;
        self.left = self.left.saturating_sub_unsigned(cost).max(i64::MIN / 2);
    }

    /// Returns the instant by which a process that joins the queue now is ordered.
    ///
    /// A tenant has a place for each of its processes. So that a process that is short does not wait for all of them in
    /// every round, it goes ahead of everyone except the first in line and those that are short too.
    pub fn place_in_queue(now: Nanos, claim: Claim, peers: &[Peer]) -> Nanos {
        let queued =
            || peers.iter().map(|peer| &peer.activity).filter(|it| it.queued_since > 0 && it.ready.1 > now);
        let first = queued().map(|other| other.queued_since).min().filter(|_| claim != Claim::None);
        let short = queued().filter(|other| other.claim != Claim::None).map(|other| other.queued_since);
        first.map_or(now, |first| short.fold(first, Nanos::max) + 1)
    }

    /// For a process that has the tokens for a turn, returns how long to wait before asking again, or `None` to
    /// start.
    pub fn wait(now: Nanos, own: &Activity, peers: &[Peer]) -> Option<Nanos> {
        let others = || peers.iter().map(|peer| &peer.activity);
        let is_ahead = |other: &Activity| {
            (1..own.queued_since).contains(&other.queued_since)
                && (other.ready.0..other.ready.1).contains(&now)
        };
        let holder = others().filter(|other| other.holds_until > now).map(|other| other.idle_at).max();
        let busy_for = holder.map(|idle_at| idle_at.saturating_sub(now));
        match others().filter(|other| is_ahead(other)).count() as u64 {
            0 => busy_for.map(|wait| wait.max(POLL)),
            // Each turn ahead of this one takes a while, so only the process that is next in line polls often.
            ahead => Some(busy_for.unwrap_or(0) + ahead * BATCH / 2),
        }
    }
}
