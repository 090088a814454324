//! One process's work on the card: its streams, and the events in them.
//!
//! A context has a clock of its own, which runs only while the process has the card. Its streams overlap freely, so
//! a stream is just the reading of that clock at which its work will end.

use std::collections::VecDeque;
use std::ops::Range;

use aliquot_share::limiter::{Ran, Stamps, Timeline, TimingId};
use aliquot_share::time::*;

use super::hardware::Hardware;

/// The length given to a kernel that waits for its peer on another card.
const UNTIL_RELEASED: Nanos = 1 << 50;

#[derive(Clone, Copy)]
pub struct Event {
    /// The reading of the context's clock at which the card reaches the event.
    due: Nanos,
    /// Its timestamp, once the card has reached it.
    pub stamp: Option<Nanos>,
}

impl Event {
    pub const UNRECORDED: Self = Self { due: Nanos::MAX, stamp: None };
}

/// A launch between two events. [`Stamps`] explains the fields.
pub struct Timing {
    pub id: TimingId,
    pub host: [Nanos; 4],
    pub was_queued: bool,
    pub events: [Event; 2],
}

#[derive(Default)]
pub struct Context {
    pub clock: Nanos,
    stream_ends: Vec<Nanos>,
    /// When each queued kernel ends. The driver blocks a launch while there are too many.
    pub kernel_ends: VecDeque<Nanos>,
    pub timings: Vec<Timing>,
    launched: Nanos,
    timeline: Timeline,
    last_start: Option<Nanos>,
}

impl Context {
    pub fn new(streams: usize) -> Self {
        Self { stream_ends: vec![0; streams], ..Self::default() }
    }

    /// Returns the clock reading at which these streams will be empty.
    pub fn end_of(&self, streams: Range<usize>) -> Nanos {
        self.stream_ends[streams].iter().copied().max().unwrap_or(0)
    }

    /// Returns the clock reading at which all the streams will be empty.
    pub fn end(&self) -> Nanos {
        self.end_of(0..self.stream_ends.len())
    }

    /// Returns the total length of the kernels that have run. Kernels that overlap each count in full.
    pub fn work_done(&self) -> i64 {
        self.launched as i64
            - self.stream_ends.iter().map(|end| end.saturating_sub(self.clock) as i64).sum::<i64>()
    }

    /// Queues a kernel. With no length, it runs until [`Self::release`].
    pub fn launch(&mut self, stream: usize, length: Option<Nanos>) {
        self.launched += length.unwrap_or(0);
        self.enqueue(stream, length.unwrap_or(UNTIL_RELEASED));
        let end = self.stream_ends[stream];
        self.kernel_ends.insert(self.kernel_ends.partition_point(|&other| other <= end), end);
    }

    pub fn record_event(&mut self, now: Nanos, stream: usize, hardware: &Hardware) -> Event {
        match hardware.stamps_at_once && self.stream_ends[stream] <= self.clock {
            true => Event { due: 0, stamp: Some(now) },
            false => Event { due: self.enqueue(stream, hardware.event.max(1)) + 1, stamp: None },
        }
    }

    /// Returns the clock reading at which the new item starts.
    fn enqueue(&mut self, stream: usize, length: Nanos) -> Nanos {
        let start = self.stream_ends[stream].max(self.clock);
        self.stream_ends[stream] = start + length;
        start
    }

    /// Ends the wait of a kernel whose peer has started. The kernel then runs for `length`.
    pub fn release(&mut self, length: Nanos) {
        let events =
            self.timings.iter_mut().map(|timing| &mut timing.events[1].due).filter(|it| **it != Nanos::MAX);
        let readings = events.chain(&mut self.stream_ends).chain(&mut self.kernel_ends);
        readings.for_each(|reading| *reading = (self.clock + length).min(*reading));
    }

    pub fn finished_timings(&mut self, now: Nanos) -> Vec<(TimingId, Option<Ran>)> {
        let place = |Timing { id, host, was_queued, events }| {
            let [start, end] = events.map(|event| event.stamp.unwrap());
            let since_previous = self.last_start.replace(start).map(|last| start as i64 - last as i64);
            (id, self.timeline.place(now, Stamps { host, was_queued, interval: end - start, since_previous }))
        };
        self.timings.extract_if(.., |timing| timing.events[1].stamp.is_some()).map(place).collect()
    }

    /// Gives the context the card for `length`, starting at the instant `from`.
    pub fn run(&mut self, from: Nanos, length: Nanos) {
        for Event { due, stamp } in self.timings.iter_mut().flat_map(|timing| &mut timing.events) {
            if stamp.is_none() && *due <= self.clock + length {
                *stamp = Some(from + due.saturating_sub(self.clock));
            }
        }
        self.clock += length;
        while self.kernel_ends.pop_front_if(|end| *end <= self.clock).is_some() {}
    }
}
