//! Divides card time between launches that run at the same time on different streams, so that it is charged once.
//!
//! Every long launch is timed, but only some short ones are. A long launch therefore cannot know which short ones ran
//! beside it. So a long launch pays for its whole span, apart from what other long launches have paid for, and a
//! short launch pays only for the time that no other launch covers.

use std::collections::VecDeque;

use super::model::LaunchKey;
use crate::limiter::activity::Span;
use crate::model::time::Nanos;

/// Bounds the spans that are kept. It is more than a full queue of the shortest long launches.
const MAX_SPANS: usize = 256;

/// Spans of time, oldest first, and merged where they overlap.
#[derive(Default)]
struct Spans(VecDeque<Span>);

impl Spans {
    /// Adds a span, and returns the fraction of it that was not covered before.
    fn add(&mut self, (began, ended): Span) -> f64 {
        let (mut merged, mut overlap) = ((began, ended), 0);
        let first = self.0.partition_point(|other| other.1 <= began);
        let last = self.0.partition_point(|other| other.0 < ended).max(first);
        for other in self.0.drain(first..last) {
            overlap += other.1.min(ended) - other.0.max(began);
            merged = (merged.0.min(other.0), merged.1.max(other.1));
        }
        self.0.insert(first, merged);
        self.0.drain(..self.0.len().saturating_sub(MAX_SPANS));
        1.0 - overlap as f64 / (ended - began).max(1) as f64
    }
}

#[derive(Default)]
pub struct Overlap {
    long: Spans,
    /// The spans of long launches, and of the short ones that are no longer waiting.
    all: Spans,
    /// Short launches that wait for the timings of the long launches that may have run beside them.
    waiting: VecDeque<(Option<LaunchKey>, Span)>,
}

impl Overlap {
    /// Adds a long launch, and returns the fraction of its span that no other long launch covers.
    pub fn add_long(&mut self, span: Span) -> f64 {
        self.all.add(span);
        self.long.add(span)
    }

    /// Adds a short launch. [`Self::next_short`] returns it later, unless it has no key.
    pub fn add_short(&mut self, key: Option<LaunchKey>, span: Span) {
        self.waiting.push_back((key, span));
    }

    /// Returns the next short launch that ended by `known_until`, and the fraction of it that no other launch covers.
    ///
    /// Every long launch that was made before `known_until` must have been added.
    pub fn next_short(&mut self, known_until: Nanos) -> Option<(LaunchKey, f64)> {
        loop {
            let is_overfull = self.waiting.len() > MAX_SPANS;
            let (key, span) = self.waiting.pop_front_if(|(_, span)| span.1 <= known_until || is_overfull)?;
            let exclusive = self.all.add(span);
            if let Some(key) = key {
                return Some((key, exclusive));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: LaunchKey = LaunchKey { code: 1, variant: None };

    #[test]
    fn time_on_several_streams_counts_once_in_any_order() {
        let mut overlap = Overlap::default();
        let spans = [(90, 100), (0, 100), (50, 150), (150, 160)];
        assert_eq!(spans.map(|span| overlap.add_long(span)), [1.0, 0.9, 0.5, 1.0]);
    }

    #[test]
    fn a_long_launch_pays_for_a_short_one_that_ended_inside_it() {
        let mut overlap = Overlap::default();
        overlap.add_short(None, (0, 15));
        overlap.add_short(Some(KEY), (10, 30));
        assert_eq!(overlap.next_short(20), None, "a long launch from 20 on is still running");
        assert_eq!(overlap.add_long((20, 100)), 1.0);
        assert_eq!(overlap.next_short(Nanos::MAX), Some((KEY, 0.25)));
    }

    #[test]
    fn a_long_launch_that_never_ends_does_not_make_short_ones_pile_up() {
        let mut overlap = Overlap::default();
        (0..1000).for_each(|index| overlap.add_short(Some(KEY), (10 * index, 10 * index + 5)));
        assert_eq!(std::iter::from_fn(|| overlap.next_short(0)).count(), 1000 - MAX_SPANS);
        assert_eq!(overlap.all.0.len(), MAX_SPANS);
    }
}
