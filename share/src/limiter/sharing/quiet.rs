//! Quiet windows, in which neighbours launch nothing so that one long launch gets a clean timing.
//!
//! Turns normally give clean timings. But a neighbour that is under its share takes no turns, and if it is never idle
//! it interrupts every launch that is longer than a time slice. A throttled process then asks for a window.

use crate::limiter::activity::{Peer, Span};
use crate::limiter::tuning::{BATCH, LINGER, MAX_WAIT, POLL, QUIET_RATIO, SPREAD, TICK};
use crate::model::time::Nanos;

#[derive(Default)]
pub struct Quiet {
    /// The window that this process has asked for, or zeroes.
    pub window: Span,
    has_launched: bool,
    next_ask: Nanos,
    /// A leaky bucket that limits how long this process pauses for others: the instant at which it will be empty.
    pauses_drain_at: Nanos,
}

impl Quiet {
    /// Asks for a window for a launch of this length, if the neighbours can give one.
    pub fn ask(&mut self, now: Nanos, length: Nanos, own_idle_at: Nanos, peers: &[Peer]) {
        let recent = || peers.iter().filter(|peer| peer.is_recent(now));
        if now < self.next_ask || !recent().all(|peer| peer.can_pause && peer.activity.quiet.1 <= now) {
            return;
        }
        // The window starts a tick from now at the earliest, so that every neighbour has read the request by then.
        let from = recent().map(|peer| peer.activity.idle_at).fold(now + TICK + BATCH, Nanos::max);
        let (from, length) = (from.max(own_idle_at), Self::room_for(length) + BATCH);
        (self.window, self.has_launched) = ((from, from + length), false);
        self.next_ask = from + QUIET_RATIO * length.max(TICK / 2) * recent().count() as u64;
    }

    /// Returns the length of a window for a launch. A short launch gets time to run twice, because its first timing
    /// includes the switch to its process.
    fn room_for(length: Nanos) -> Nanos {
        let launches = if length < TICK { 2.0 } else { 1.0 };
        (length as f64 * (launches + SPREAD)) as Nanos + LINGER
    }

    /// Returns whether this process has asked for a window and not yet launched in it.
    pub fn is_awaited(&self, now: Nanos) -> bool {
        now < self.window.1 && !self.has_launched
    }

    /// Returns how long the launch that asked must wait for its window to start and for the card to empty.
    pub fn wait_for_own(&self, now: Nanos, peers: &[Peer]) -> Option<Nanos> {
        let (from, _) = self.window;
        let is_draining = now < from + TICK && peers.iter().any(|peer| peer.active_until() > now);
        (now < from || is_draining).then(|| from.saturating_sub(now).max(POLL))
    }

    /// Keeps the window open for a launch that goes now.
    pub fn note_launch(&mut self, now: Nanos, length: Nanos) {
        (self.window.1, self.has_launched) = (now + Self::room_for(length), true);
    }

    /// Returns the start of the next window that a neighbour has asked for.
    pub fn next_of_others(now: Nanos, peers: &[Peer]) -> Option<Nanos> {
        peers
            .iter()
            .map(|peer| peer.activity.quiet)
            .filter(|window| window.1 > now)
            .map(|window| window.0)
            .min()
    }

    /// Returns how long a launch that would end at `ends` must wait for a neighbour's window.
    pub fn wait_for_others(&self, now: Nanos, ends: Nanos, peers: &[Peer]) -> Option<Nanos> {
        // A neighbour that asks too often is ignored.
        let is_within_limit = self.pauses_drain_at < now + QUIET_RATIO * MAX_WAIT;
        let windows = peers.iter().map(|peer| peer.activity.quiet);
        let until =
            windows.filter(|&(from, until)| from <= ends && now < until).map(|window| window.1).max()?;
        is_within_limit.then(|| ((until - now) / 2).max(POLL))
    }

    pub fn note_paused(&mut self, now: Nanos, length: Nanos) {
        self.pauses_drain_at = self.pauses_drain_at.max(now) + length * QUIET_RATIO / 2;
    }
}
