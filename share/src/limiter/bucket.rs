//! The token bucket that all the processes of a tenant share. Tokens are card time, and arrive at the share's rate.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::tuning::MAX_DEBT;
use crate::model::Cores;
use crate::model::time::{Nanos, SECOND};

/// A debt above this can only come from a damaged ledger, and is cancelled.
const MAX_PLAUSIBLE_DEBT: Nanos = 100 * SECOND;

/// A tenant's token bucket on one card.
///
/// Its whole state is the instant at which the debt will be paid off, as in the generic cell rate algorithm. That is
/// one word, so every process of the tenant can update it without a lock.
#[derive(Clone, Copy)]
pub struct TokenBucket<'a> {
    paid_until: &'a AtomicU64,
    cores: Cores,
}

impl<'a> TokenBucket<'a> {
    /// Returns the bucket whose state is stored in `paid_until`. A new bucket's state is zero.
    pub fn new(paid_until: &'a AtomicU64, cores: Cores) -> Self {
        Self { paid_until, cores }
    }

    /// Returns how long a launch must wait from `now`.
    pub fn wait(self, now: Nanos) -> Nanos {
        let paid_until = self.paid_until.load(Relaxed);
        if paid_until > now.saturating_add(self.cores.0.whole_for(MAX_PLAUSIBLE_DEBT)) {
            let _ = self.paid_until.compare_exchange(paid_until, now, Relaxed, Relaxed);
            return 0;
        }
        paid_until.saturating_sub(now + self.cores.0.whole_for(MAX_DEBT))
    }

    /// Returns how long the share takes to earn `card_time`.
    pub fn time_to_earn(self, card_time: Nanos) -> Nanos {
        self.cores.0.whole_for(card_time)
    }

    /// Returns the card time that the share earns in `wall_time`.
    pub fn earned_in(self, wall_time: Nanos) -> Nanos {
        self.cores.0.of(wall_time)
    }

    /// Returns whether the tenant has unused tokens.
    pub fn has_credit(self, now: Nanos) -> bool {
        self.paid_until.load(Relaxed) < now
    }

    /// Returns the tenant's unused tokens as card time. A debt is negative.
    pub(super) fn balance(self, now: Nanos) -> i64 {
        let ahead = now as i64 - self.paid_until.load(Relaxed).min(i64::MAX as u64) as i64;
        ahead.signum() * self.cores.0.of(ahead.unsigned_abs()) as i64
    }

    /// Holds the tenant's next launches back by `wall_time`, whatever its share.
    pub fn delay(self, wall_time: Nanos) {
        self.paid_until.fetch_add(wall_time, Relaxed);
    }

    /// Cancels as much of the debt as is needed for the next launch to go at once.
    pub fn cap_debt(self, now: Nanos) {
        self.paid_until.fetch_min(now + self.cores.0.whole_for(MAX_DEBT), Relaxed);
    }

    /// Returns for how long the bucket has been full, and so has been losing the tokens that arrived.
    pub(super) fn overflow(self, now: Nanos, max_credit: Nanos) -> Nanos {
        now.saturating_sub(self.cores.0.whole_for(max_credit)).saturating_sub(self.paid_until.load(Relaxed))
    }

    /// Charges card time, or refunds it if it is negative. Any credit above `max_credit` is dropped first.
    pub fn charge(self, now: Nanos, card_time: i64, max_credit: Nanos) {
        let earliest = now.saturating_sub(self.cores.0.whole_for(max_credit));
        let drain_time = card_time.signum() * self.cores.0.whole_for(card_time.unsigned_abs()) as i64;
        let later = |paid_until: Nanos| Some(paid_until.max(earliest).saturating_add_signed(drain_time));
        let _ = self.paid_until.fetch_update(Relaxed, Relaxed, later);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limiter::tuning::MAX_CREDIT;
    use crate::model::time::MILLISECOND;

    /// Returns the card time that a tenant launches in `span`, starting after a long idle time.
    fn launched(cores: &str, kernel: Nanos, span: Nanos) -> Nanos {
        let state = AtomicU64::new(0);
        let bucket = TokenBucket::new(&state, cores.parse().unwrap());
        let (start, mut total) = (1000 * SECOND, 0);
        let mut now = start;
        while now <= start + span {
            bucket.charge(now, kernel as i64, MAX_CREDIT);
            total += kernel;
            now += bucket.wait(now);
        }
        total
    }

    #[test]
    fn a_flood_gets_its_share_whatever_the_kernel() {
        for kernel in [20_000, MILLISECOND, 200 * MILLISECOND] {
            let extra = launched("30", kernel, 10 * SECOND) - 3 * SECOND;
            let rounding = MILLISECOND / 10;
            assert!(extra <= MAX_DEBT + MAX_CREDIT + kernel + rounding, "{kernel}: {extra}");
        }
    }

    #[test]
    fn idleness_is_saved_only_briefly() {
        assert_eq!(launched("50", MILLISECOND, 0), 56 * MILLISECOND);
    }

    #[test]
    fn a_refund_shortens_the_wait() {
        let state = AtomicU64::new(SECOND);
        let bucket = TokenBucket::new(&state, "25".parse().unwrap());
        bucket.charge(SECOND, 105_000_000, MAX_CREDIT);
        assert_eq!(bucket.wait(SECOND), 400 * MILLISECOND);
        bucket.charge(SECOND, -50_000_000, MAX_CREDIT);
        assert_eq!(bucket.wait(SECOND), 200 * MILLISECOND);
    }
}
