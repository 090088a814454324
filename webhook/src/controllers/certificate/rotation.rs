//! The schedule on which `issuer` makes certificates and starts to serve them. It is pure.
//!
//! A new certificate is made when the newest has lived a third of its lifetime. The API servers are told to
//! trust it at once, but it is served only after a sixth of its lifetime, when all of them have heard of it.
//! Each certificate stays trusted until it expires.

/// A new certificate is due after the newest one's lifetime divided by this.
const RENEWAL_DIVISOR: u64 = 3;
/// A certificate is served after its lifetime divided by this.
const SERVING_DIVISOR: u64 = 6;

/// Holds the times at which a certificate was made and at which it expires, in Unix seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Validity {
    pub from: u64,
    pub until: u64,
}

impl Validity {
    pub fn has_expired(self, now: u64) -> bool {
        now >= self.until
    }

    /// Returns whether the certificate's age has reached its lifetime divided by `divisor`.
    fn has_lived(self, now: u64, divisor: u64) -> bool {
        now >= self.from + self.until.saturating_sub(self.from) / divisor
    }
}

/// Returns whether a new certificate is due. `valid` lists the unexpired ones, oldest first.
pub fn needs_another(valid: &[Validity], now: u64) -> bool {
    valid.last().is_none_or(|newest| newest.has_lived(now, RENEWAL_DIVISOR))
}

/// Returns the newest certificate that has been trusted for long enough, or the oldest if none has.
pub fn to_serve(valid: &[Validity], now: u64) -> Option<Validity> {
    let is_ready = |pair: &&[Validity; 2]| {
        let [previous, candidate] = **pair;
        // After an outage the previous certificate may be close to expiry. The switch then comes halfway
        // there.
        let age = now.saturating_sub(candidate.from);
        candidate.has_lived(now, SERVING_DIVISOR) || previous.until < now + age
    };
    valid.array_windows().rfind(is_ready).map(|&[_, candidate]| candidate).or(valid.first().copied())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_served_certificate_has_long_been_trusted_and_is_far_from_expiry() {
        let mut valid = Vec::<Validity>::new();
        let mut ever_served = BTreeSet::new();
        for now in 0..3000 {
            valid.retain(|validity| !validity.has_expired(now));
            if needs_another(&valid, now) {
                valid.push(Validity { from: now, until: now + 600 });
            }
            let served = to_serve(&valid, now).unwrap();
            assert!(served.from == 0 || now >= served.from + 100, "{now}: {served:?}");
            assert!(served.until >= now + 300, "{now}: {served:?}");
            assert!(valid.len() <= 3);
            ever_served.insert(served);
        }
        assert_eq!(ever_served.len(), 15);
    }

    #[test]
    fn after_a_long_outage_the_new_certificate_is_served_before_the_old_one_expires() {
        let valid = [Validity { from: 0, until: 600 }, Validity { from: 590, until: 1190 }];
        assert_eq!([591, 597].map(|now| to_serve(&valid, now).unwrap().from), [0, 590]);
    }
}
