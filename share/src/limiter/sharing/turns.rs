//! Greedy processes take turns on the card, in the order in which they asked.
//!
//! Left to the card, they would get equal slices whatever their shares, lose time to a switch at every slice,
//! and never see a clean timing. A turn is the share's part of a round, so if the card cannot serve all the
//! shares, all fall short in proportion. A process that is under its share never waits for a turn.

use crate::limiter::activity::{Activity, Peer};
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
    /// The card time that it has launched since then, and the part of a card that it would use if it were alone.
    launched: Nanos,
    pub demand: f64,
    /// When the program last returned from a wait for the card.
    synchronized_at: Nanos,
}

impl Turns {
    /// A round is stretched by launches that cannot be cut short.
    pub fn round(own_longest: Nanos, now: Nanos, peers: &[Peer]) -> Nanos {
        let recent = peers.iter().filter(|peer| peer.is_recent(now));
        ROUND + own_longest + recent.map(|peer| peer.activity.longest_launch).sum::<Nanos>()
    }

    pub fn is_greedy(&self) -> bool {
        self.is_greedy
    }

    /// A process that leaves gaps does not keep the card between its launches, even in its turn.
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

    /// Takes in a new launch, which finds that the process's work should have ended at `idle_at`. A process that
    /// loses a switch at every kernel never runs out of tokens, and shows its greed only by never being idle.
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

    pub fn begin(&mut self, length: Nanos, ends_at: Nanos) {
        self.ends_at = ends_at;
        self.left = (self.left + length as i64).clamp(0, length as i64);
    }

    pub fn spend(&mut self, cost: Nanos) {
        self.launched += cost;
        self.left = self.left.saturating_sub_unsigned(cost).max(i64::MIN / 2);
    }

    /// How long a process that has the tokens for a turn must wait before it looks again, if it cannot start.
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
            // Each turn before this one takes a while, so only the next in line looks often.
            ahead => Some(busy_for.unwrap_or(0) + ahead * BATCH / 2),
        }
    }
}
