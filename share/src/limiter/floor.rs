//! Floors: a tenant that has booked a share gets it whenever it has work, whatever unbooked neighbours launch.
//!
//! Token buckets and turns already keep booked tenants out of each other's time. A neighbour with no booking has no
//! bucket, and the card gives it an equal time slice for each of its processes. So a booked process tracks its *lag*:
//! the card time that it was owed and has not had. When the lag grows, the process is *short*, and it publishes a
//! *claim* on the card. Unbooked processes launch nothing during a claim, and are never delayed otherwise.

use super::activity::{Claim, Peer};
use super::tuning::*;
use crate::model::Priority;
use crate::model::time::Nanos;

/// What the rest of the limiter knows at a tick.
pub struct Progress {
    /// The booked fraction of the card.
    pub share: f64,
    /// The total card time of the process's launches that should have ended by now.
    pub executed: i64,
    /// The most that the whole tenant can be owed: its unused tokens, plus the work that this process has queued.
    pub tenant_lag: i64,
    /// The card time whose tokens the tenant has lost since the last tick, because its bucket was full.
    pub lost: Nanos,
}

/// Tracks the lag of one process.
#[derive(Default)]
pub struct Floor {
    lag: i64,
    pub claim: Claim,
    /// The time before this has been counted as active or idle.
    counted_until: Nanos,
    /// Since the last tick, the time in which the process had work, and the part of that which was short gaps.
    active: Nanos,
    gaps: Nanos,
    /// Fading sums of the executed work and of the gaps, which give the duty cycle.
    recent_work: f64,
    recent_gaps: f64,
    ticked_at: Nanos,
    executed: i64,
    /// The card time whose tokens were lost during the claim, and that has not been reported as missed.
    lost: Nanos,
}

impl Floor {
    /// Counts the time up to `until` as time in which the process had work.
    pub fn note_busy(&mut self, until: Nanos) {
        self.active += until.saturating_sub(self.counted_until).min(MAX_SILENCE);
        self.counted_until = self.counted_until.max(until);
    }

    /// Counts the time up to `now` as idle. A short gap before each of these launches still counts as having work,
    /// because a neighbour that took the card in such a gap would keep it for a whole time slice.
    pub fn note_idle(&mut self, now: Nanos, launches: u64) {
        let idle = now.saturating_sub(self.counted_until);
        let gaps = if idle <= LINGER * launches { idle } else { 0 };
        (self.active, self.gaps) = (self.active + gaps, self.gaps + gaps);
        self.counted_until = self.counted_until.max(now);
    }

    /// Returns the fraction of its active time in which the process would use a card that it had to itself.
    pub fn duty_cycle(&self) -> f64 {
        if self.recent_gaps > 0.0 { self.recent_work / (self.recent_work + self.recent_gaps) } else { 1.0 }
    }

    /// Updates the lag and the claim. Returns the booked card time that the tenant has wanted and lost for good.
    pub fn tick(&mut self, now: Nanos, progress: Progress) -> Nanos {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.ticked_at, now));
        let executed = progress.executed - std::mem::replace(&mut self.executed, progress.executed);
        let (active, gaps) = (std::mem::take(&mut self.active), std::mem::take(&mut self.gaps));
        // The process was idle or stopped, so nobody has kept it from the card.
        if elapsed > MAX_SILENCE {
            (self.lag, self.claim) = (0, Claim::None);
            return 0;
        }
        let kept = 1.0 - (active as f64 / DUTY_MEMORY as f64).min(1.0);
        self.recent_work = (self.recent_work * kept + executed as f64).max(0.0);
        self.recent_gaps = self.recent_gaps * kept + gaps as f64;

        // A process that cannot fill its share even when it is alone is owed only what it can use.
        let owed = progress.share.min(self.duty_cycle() - FLOOR_TOLERANCE).max(0.0) * active as f64;
        let lag = self.lag + owed as i64 - executed;
        self.lag = lag.min(progress.tenant_lag).max(-(SHORT_LAG as i64));
        self.claim = match self.lag.max(0) as Nanos {
            0 => Claim::None,
            lag if lag > 2 * SHORT_LAG => Claim::All,
            lag if lag > SHORT_LAG && self.claim == Claim::None => Claim::Most,
            _ => self.claim,
        };

        // Lag beyond the tenant's is either time that its other processes had, or time whose tokens were lost.
        self.lost = if self.claim == Claim::All { (self.lost + progress.lost).min(MAX_CREDIT) } else { 0 };
        let missed = self.lost.min((lag - self.lag).max(0) as Nanos);
        self.lost -= missed;
        missed
    }
}

/// Holds an unbooked process back while a booked neighbour is short.
#[derive(Default)]
pub struct FloorKeeper {
    yielding_since: Option<Nanos>,
}

impl FloorKeeper {
    /// Returns the most work that an unbooked process may have queued, or `None` if no neighbour has a booking.
    ///
    /// Queued work cannot be taken back, so this bounds how long a claim takes to have an effect.
    pub fn max_queue(now: Nanos, peers: &[Peer]) -> Option<Nanos> {
        let last_claim =
            peers.iter().filter(|peer| peer.is_booked()).map(|it| it.activity.claims_until).max()?;
        let total = if last_claim + RECENT > now { BATCH } else { UNBOOKED_QUEUE };
        Some(total / Self::unbooked(now, peers))
    }

    /// Returns how long a launch that will take `cost` must wait for the neighbours' claims.
    pub fn wait(&mut self, now: Nanos, priority: Priority, cost: Nanos, peers: &[Peer]) -> Option<Nanos> {
        let least = if priority == Priority::High { Claim::All } else { Claim::Most };
        let claims = peers.iter().map(|peer| &peer.activity).filter(|activity| activity.claim >= least);
        let until = claims.map(|activity| activity.claims_until).max().filter(|&until| until > now);
        // A card that is fully booked leaves nothing, but a launch must go at some point, or the program would hang.
        let longest = (TRICKLE_RATIO * cost.max(BATCH) * Self::unbooked(now, peers)).min(MAX_TRICKLE_WAIT);
        let until = until.filter(|_| now < *self.yielding_since.get_or_insert(now) + longest);
        if until.is_none() {
            self.yielding_since = None;
        }
        until.map(|until| (until - now).clamp(POLL, BATCH / 2))
    }

    /// Counts the unbooked processes that have recently had work, including this one.
    fn unbooked(now: Nanos, peers: &[Peer]) -> u64 {
        1 + peers.iter().filter(|peer| !peer.is_booked() && peer.wants_card(now)).count() as u64
    }
}
