//! When a certificate is made, served and dropped. Each is trusted well before it is served, and until it ends.

/// From when and until when a certificate holds, in Unix seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Term {
    pub from: u64,
    pub until: u64,
}

impl Term {
    pub fn is_over(self, now: u64) -> bool {
        now >= self.until
    }

    fn has_passed_part(self, now: u64, divisor: u64) -> bool {
        now >= self.from + self.until.saturating_sub(self.from) / divisor
    }
}

/// `terms` are those that are not over, oldest first.
pub fn needs_another(terms: &[Term], now: u64) -> bool {
    terms.last().is_none_or(|newest| newest.has_passed_part(now, 3))
}

/// The newest that every API server has had time to hear of, or else the oldest.
pub fn to_serve(terms: &[Term], now: u64) -> Option<Term> {
    let heard_of = |(index, term): &(usize, &Term)| {
        let older_is_ending =
            index.checked_sub(1).is_some_and(|it| terms[it].until < now + (now - term.from.min(now)));
        term.has_passed_part(now, 6) || older_is_ending
    };
    terms.iter().enumerate().rfind(heard_of).map(|(_, term)| *term).or(terms.first().copied())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_served_has_long_been_trusted_and_is_far_from_its_end() {
        let (mut terms, mut served) = (Vec::<Term>::new(), std::collections::BTreeSet::new());
        for now in 0..3000 {
            terms.retain(|term| !term.is_over(now));
            if needs_another(&terms, now) {
                terms.push(Term { from: now, until: now + 600 });
            }
            let term = to_serve(&terms, now).unwrap();
            assert!((term.from == 0 || now >= term.from + 100) && term.until >= now + 300, "{now}: {term:?}");
            assert!(terms.len() <= 3);
            served.insert(term);
        }
        assert_eq!(served.len(), 15);
    }

    #[test]
    fn after_a_long_outage_the_new_one_is_served_before_the_old_one_ends() {
        let terms = [Term { from: 0, until: 600 }, Term { from: 590, until: 1190 }];
        assert_eq!([591, 597].map(|now| to_serve(&terms, now).unwrap().from), [0, 590]);
    }
}
