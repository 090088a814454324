//! Measures how long launches run on the card, by recording a CUDA event before and after each. The limiter chooses
//! which launches to time, and turns the timings into estimates.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use aliquot_share::limiter::{Ran, Stamps, Timeline, TimingId};
use aliquot_share::time::Nanos;

use crate::base::clock;
use crate::base::driver::cuda::{ContextHandle, Event, Stream};
use crate::base::lock::Mutex;
use crate::base::outcome::Outcome;
use crate::base::status::Status;
use crate::state::capture::Captures;
use crate::state::lock_order;

/// Whether any timing has succeeded in this process.
static HAS_TIMED: AtomicBool = AtomicBool::new(false);
/// Whether the driver answered "not supported" before any timing had succeeded.
static IS_UNSUPPORTED: AtomicBool = AtomicBool::new(false);

/// Describes a launch whose events have been recorded, but not yet read.
struct Timing {
    id: TimingId,
    stream: u64,
    start: Event,
    end: Event,
    /// The host's clock around the three calls. See [`Stamps`].
    host: [Nanos; 4],
    /// Whether earlier work was still ahead of the launch when the launch returned.
    was_queued: bool,
}

#[derive(Default)]
struct TimerState {
    /// Whether the context has been destroyed, and its events with it.
    is_closed: bool,
    pending: Vec<Timing>,
    /// Events that can be reused. They are never destroyed, except together with their context.
    spare: Vec<Event>,
    /// The start of the last timing that was placed on the timeline.
    previous_start: Option<Event>,
    timeline: Timeline,
}

/// Times launches in one context.
pub struct Timer {
    context: ContextHandle,
    state: Mutex<lock_order::Timer, TimerState>,
}

impl Timer {
    pub fn new(context: ContextHandle) -> Self {
        Self { context, state: Mutex::default() }
    }

    /// Returns whether this driver has turned out to be unable to time kernels.
    pub fn is_unsupported() -> bool {
        IS_UNSUPPORTED.load(Relaxed)
    }

    /// Runs a launch between two events. Returns the launch's outcome, and whether it is being timed.
    pub fn time(
        &self,
        id: TimingId,
        stream: Stream,
        captures: &Captures,
        launch: impl FnOnce() -> Outcome,
    ) -> (Outcome, bool) {
        let Some((start, end)) = self.take_event().zip(self.take_event()) else { return (launch(), false) };
        let before = clock::now();
        let started = start.record(stream);
        let launching = clock::now();
        let outcome = launch();
        let launched = clock::now();
        let is_timed =
            outcome.is_ok() && started.and_then(|()| end.record(stream)).inspect_err(note_failure).is_ok();
        let host = [before, launching, launched, clock::now()];
        let was_queued = is_timed && captures.unless_open(|| start.is_pending()) == Some(true);

        let mut state = self.state.lock();
        if is_timed {
            state.pending.push(Timing { id, stream: stream.identity(), start, end, host, was_queued });
        } else {
            state.spare.extend([start, end]);
        }
        (outcome, is_timed)
    }

    fn take_event(&self) -> Option<Event> {
        if Self::is_unsupported() {
            return None;
        }
        let spare = self.state.lock().spare.pop();
        spare.or_else(|| self.context.while_current(Event::create).flatten().inspect_err(note_failure).ok())
    }

    /// Returns the timings that have finished. It returns `None` if another thread is using the timer, or if a
    /// capture is open, since querying an event would invalidate the capture.
    pub fn collect(&self, captures: &Captures) -> Option<Vec<(TimingId, Option<Ran>)>> {
        // This must not wait: at exit, the lock may belong to a thread that will never run again.
        let mut state = self.state.try_lock()?;
        captures.unless_open(|| if state.is_closed { Vec::new() } else { state.take_finished() })
    }

    /// Runs a call that may destroy the events of `timers`, while no thread can query them. If the call returns
    /// `true`, the timers are closed for good. The caller must hold the `primary` lock of the timers' card.
    pub fn close_if<'a>(
        timers: impl Iterator<Item = &'a Self>,
        destroy: impl FnOnce() -> Outcome<bool>,
    ) -> Outcome<bool> {
        let mut states = Mutex::lock_all(timers.map(|timer| &timer.state));
        let is_destroyed = destroy()?;
        states.iter_mut().for_each(|state| state.is_closed |= is_destroyed);
        Ok(is_destroyed)
    }

    /// Stops all queries of this timer's events, which are about to be destroyed.
    pub fn close(&self) {
        self.state.lock().is_closed = true;
    }

    /// Removes and returns the timings that have not been read.
    pub fn take_pending(&mut self) -> impl Iterator<Item = TimingId> {
        self.state.get_mut().pending.drain(..).map(|timing| timing.id)
    }
}

impl TimerState {
    fn take_finished(&mut self) -> Vec<(TimingId, Option<Ran>)> {
        let (mut finished, mut busy_streams) = (Vec::new(), Vec::new());
        for timing in std::mem::take(&mut self.pending) {
            // A stream runs in order, so the timings behind an unfinished one need no query.
            if busy_streams.contains(&timing.stream) {
                self.pending.push(timing);
                continue;
            }
            match timing.end.time_since(timing.start) {
                Ok(interval) => finished.push((timing.id, self.place(&timing, interval.max(0) as Nanos))),
                Err(Status::CUDA_NOT_READY) => {
                    busy_streams.push(timing.stream);
                    self.pending.push(timing);
                }
                Err(status) => {
                    note_failure(&status);
                    finished.push((timing.id, None));
                    self.spare.extend([timing.start, timing.end]);
                }
            }
        }
        finished
    }

    /// Works out when a finished launch ran on the host's clock, and recycles the events that are no longer needed.
    fn place(&mut self, timing: &Timing, interval: Nanos) -> Option<Ran> {
        let Timing { start, end, host, was_queued, .. } = *timing;
        let since_previous = self.previous_start.and_then(|previous| start.time_since(previous).ok());
        HAS_TIMED.store(true, Relaxed);
        self.spare.push(end);
        self.spare.extend(self.previous_start.replace(start));
        self.timeline.place(clock::now(), Stamps { host, was_queued, interval, since_previous })
    }
}

/// Turns timing off if the driver does not support it. Any other failure comes from the program's own mistake, which
/// the driver reports to the program.
fn note_failure(status: &Status) {
    let is_unsupported = *status == Status::CUDA_NOT_SUPPORTED && !HAS_TIMED.load(Relaxed);
    if is_unsupported && !IS_UNSUPPORTED.swap(true, Relaxed) {
        log::warn!(
            "this driver cannot time kernels, so the cores share is enforced from the card's utilisation alone"
        );
    }
}
