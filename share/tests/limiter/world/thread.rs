//! One thread of a simulated process: where it is in its load, and what it does next.

use std::ops::Range;

use aliquot_share::limiter::{LocalBudget, Request, Shape, TimingId};
use aliquot_share::time::*;
use aliquot_simulator::trace::{Action, Call};

use super::context::Context;
use super::program::Load;

/// What a thread does when it next wakes.
#[derive(Clone, Copy)]
pub enum Phase {
    /// It begins its next call.
    Calling,
    /// It asks the limiter whether its launch may go.
    Asking(Request),
    /// It records the first event of a timing.
    Starting(TimingId),
    /// It queues the call's work.
    Launching(Option<TimingId>),
    /// It records the second event of a timing.
    Ending { id: TimingId, launched: Nanos },
    /// It waits until the driver's queue has room, which is when the context's clock reads this.
    QueueFull(Nanos),
    /// It waits for its streams to empty.
    Synchronizing,
}

pub struct Thread {
    pub load: Load,
    /// The context's streams that belong to this thread.
    pub streams: Range<usize>,
    pub phase: Phase,
    pub wakes: Nanos,
    pub budget: Box<LocalBudget>,
    pub call_began: Nanos,
    next_call: usize,
    launches: usize,
}

impl Thread {
    pub fn new(load: Load, first_stream: usize, starts: Nanos) -> Self {
        Self {
            streams: first_stream..first_stream + load.streams,
            load,
            phase: Phase::Calling,
            wakes: starts,
            budget: LocalBudget::boxed(),
            call_began: 0,
            next_call: 0,
            launches: 0,
        }
    }

    /// If the thread is blocked on the card, returns the reading of the context's clock that wakes it.
    pub fn awaited_reading(&self, context: &Context) -> Option<Nanos> {
        match self.phase {
            Phase::QueueFull(reading) => Some(reading.min(context.end())),
            Phase::Synchronizing => Some(context.end_of(self.streams.clone())),
            _ => None,
        }
    }

    pub fn is_runnable(&self, now: Nanos, context: &Context) -> bool {
        self.awaited_reading(context).map_or(self.wakes <= now, |reading| reading <= context.clock)
    }

    pub fn call(&self) -> Call {
        self.load.calls[self.next_call % self.load.calls.len()]
    }

    pub fn stream(&self) -> usize {
        self.streams.start + self.launches % self.streams.len()
    }

    /// Returns the handle and the shape of the call if it is a launch, which is all that the limiter sees.
    pub fn launch(&self) -> Option<(usize, Shape)> {
        // Each thread has functions of its own.
        let base = self.streams.start << 20;
        match self.call().action {
            Action::Kernel { function, blocks, threads } => {
                let code = base + 0x1000 + 64 * function as usize;
                Some((code, Shape::new(code, [blocks, 1, 1], [threads, 1, 1])))
            }
            Action::Graph => Some((base + 64, Shape::new(base + 64, [0; 3], [0; 3]))),
            _ => None,
        }
    }

    pub fn sleep_until(&mut self, wakes: Nanos, phase: Phase) {
        (self.wakes, self.phase) = (wakes, phase);
    }

    pub fn finish_call(&mut self, now: Nanos) {
        self.launches += usize::from(self.launch().is_some());
        self.next_call += 1;
        self.sleep_until(now.max(self.call_began + self.call().host), Phase::Calling);
    }
}
