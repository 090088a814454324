//! Streams, and each context's record of the work that is queued in them.
//!
//! Queued work is not stored. It is enough to know the *reading* of the context's clock at which it will end.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use aliquot_simulator::Nanos;
use rustc_hash::FxHashMap;

use crate::base::handle::Handle;
use crate::base::thread::Thread;
use crate::state::capture::Position;

/// Says how a stream synchronises with the other streams of its context.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The legacy default stream waits for all blocking streams.
    Legacy,
    /// A blocking stream waits for the legacy stream.
    Blocking,
    /// A non-blocking stream waits for no other.
    NonBlocking,
}

/// Holds a stream.
pub struct Stream {
    pub context: Handle,
    pub kind: Kind,
    /// The stream's position in a capture, if it is being captured.
    pub capture: Option<Position>,
    /// The reading at which the stream's last work ends.
    pub end: Nanos,
}

impl Stream {
    /// Returns a stream with no work.
    pub fn new(context: Handle, kind: Kind) -> Self {
        Self { context, kind, capture: None, end: 0 }
    }
}

/// Summarises the work in all the streams of one context.
#[derive(Default)]
pub struct Queue {
    /// The default streams that have been used: the legacy one under `None`, and each thread's own.
    pub default_streams: FxHashMap<Option<Thread>, Handle>,
    /// The reading at which the legacy stream's work ends.
    pub legacy_end: Nanos,
    /// The reading at which the work of all blocking streams ends.
    pub blocking_end: Nanos,
    /// The reading at which all work ends.
    pub end: Nanos,
    /// The recorded events that the clock has not reached, each with its reading, earliest first.
    pub events: BinaryHeap<Reverse<(Nanos, Handle)>>,
    /// The readings at which unfinished launches end, earliest first.
    launches: BinaryHeap<Reverse<Nanos>>,
}

impl Queue {
    /// Records a launch that ends at the reading `end`, while the context's clock reads `clock`.
    ///
    /// If more than `depth` launches are now unfinished, this returns the reading at which the first one ends.
    pub fn push_launch(&mut self, end: Nanos, clock: Nanos, depth: usize) -> Option<Nanos> {
        while self.launches.peek().is_some_and(|&Reverse(end)| end <= clock) {
            self.launches.pop();
        }
        self.launches.push(Reverse(end));
        self.launches.peek().filter(|_| self.launches.len() > depth).map(|&Reverse(reading)| reading)
    }
}
