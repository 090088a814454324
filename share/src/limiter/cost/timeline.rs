//! Converts a pair of events into the span in which a launch ran, on the host's clock.
//!
//! The driver gives only the time between two events. Their position on the host's clock is worked out from when they
//! were recorded, and from the time since the previous timing.

use crate::limiter::activity::Span;
use crate::limiter::tuning::{CLOCK_DRIFT, EVENT_BIAS, IN_A_ROW, SHORTEST_LAUNCH, STALL};
use crate::model::time::Nanos;

/// What is known of a timed launch once both its events have been reached.
#[derive(Clone, Copy, Debug)]
pub struct Stamps {
    /// The host's clock before the first event, before the launch, after it, and after the second event.
    pub host: [Nanos; 4],
    /// Whether the card had yet to reach the first event when the second had been recorded.
    pub was_queued: bool,
    /// The time between the events.
    pub interval: Nanos,
    /// The time from the previous timing's first event to this timing's, if the driver gave it.
    pub since_previous: Option<i64>,
}

/// When a launch ran.
#[derive(Clone, Copy, Debug)]
pub struct Ran {
    /// The span, which includes any time for which neighbours had the card.
    pub span: Span,
    /// Whether the first event was stamped before the launch arrived. A wait for the card may then be in the span.
    pub was_idle: bool,
}

/// The relation between the card's clock and the host's, for one context.
#[derive(Default)]
pub struct Timeline {
    previous_start: Option<Nanos>,
    stalls: u32,
}

impl Timeline {
    /// Places a timing on the host's clock. Returns `None` if the host stalled, which makes the timing meaningless.
    pub fn place(&mut self, now: Nanos, stamps: Stamps) -> Option<Ran> {
        let Stamps { host: [before, started, launched, recorded], was_queued, interval, since_previous } =
            stamps;
        // An event cannot be stamped before it is recorded. So each timing that starts on an idle card synchronises
        // the clocks.
        let by_previous = (self.previous_start.zip(since_previous))
            .map(|(previous, gap)| previous.saturating_add_signed(gap - gap.abs() / CLOCK_DRIFT));
        let earliest = if was_queued { recorded } else { before };
        let began = by_previous.unwrap_or(before).min(now.saturating_sub(interval)).max(earliest);
        self.previous_start = Some(began);

        let (call, lead, ended) = (launched - started, launched.saturating_sub(began), began + interval);
        let is_blocking = lead > STALL.max(interval / 2);
        let is_stalled = is_blocking || recorded > launched + STALL && ended < recorded + STALL;
        self.stalls = if is_stalled { self.stalls.saturating_add(1) } else { 0 };
        let start = match self.stalls {
            // The kernel cannot start before the call that launches it has done its work.
            0 => (began + lead.min(call)).min(ended - interval.min(EVENT_BIAS + SHORTEST_LAUNCH.min(call))),
            1..IN_A_ROW => return None,
            // Repeated stalls mean that every launch waits for its kernel, as under `CUDA_LAUNCH_BLOCKING`.
            _ if is_blocking => began,
            _ => ended,
        };
        Some(Ran { span: (start, ended), was_idle: began < recorded })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Places a timing, with all times in microseconds. The launch call takes `call`, and each event takes 2.
    fn place(
        timeline: &mut Timeline,
        at: Nanos,
        call: Nanos,
        interval: Nanos,
        was_queued: bool,
    ) -> Option<Span> {
        let host = [at, at + 2, at + 2 + call, at + 4 + call].map(|us| us * 1000);
        let stamps = Stamps { host, was_queued, interval: interval * 1000, since_previous: None };
        timeline.place(Nanos::MAX, stamps).map(|Ran { span, .. }| (span.0 / 1000, span.1 / 1000))
    }

    #[test]
    fn the_launch_call_is_left_out_on_an_idle_card_and_nothing_is_in_a_queue() {
        let timeline = &mut Timeline::default();
        assert_eq!(place(timeline, 100, 4, 28, false), Some((104, 128)));
        assert_eq!(place(timeline, 200, 4, 23, true), Some((208, 231)));
    }

    #[test]
    fn a_stall_is_dropped_unless_every_launch_blocks() {
        let timeline = &mut Timeline::default();
        assert_eq!(
            [0, 1000, 2000].map(|at| place(timeline, at, 900, 901, false)),
            [None, None, Some((2000, 2901))]
        );
    }
}
