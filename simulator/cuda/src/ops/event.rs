//! Records and completes events.
//!
//! An event's timestamp comes from the wall clock, so the interval between two events includes other contexts'
//! time slices. An event with timing is a small piece of work, for which its context must be on the card. An
//! event without timing costs the card nothing.

use std::cmp::Reverse;

use aliquot_simulator::{Nanos, Session};

use crate::base::error::{Error, Result, require};
use crate::base::handle::{Fence, Handle};
use crate::state::driver::Driver;
use crate::state::event::{Event, EventState};

impl Driver {
    /// Records an event at the end of a resolved stream, or in that stream's capture.
    pub fn record_event(&mut self, handle: Handle, stream: Handle) -> Result {
        self.count_event_call(handle)?;
        require(self.event(handle)?.context == self.streams[&stream].context, Error::InvalidHandle)?;
        let state = match self.capture_work(stream, 0)? {
            Some(position) => EventState::Captured(position),
            None => self.queue_event(handle, stream)?,
        };
        self.event(handle)?.state = state;
        Ok(())
    }

    /// Returns an event's state for a call that waits for it or queries it, which a capture may forbid.
    pub fn query_event(&mut self, handle: Handle) -> Result<EventState> {
        let Event { context, state, .. } = *self.event(handle)?;
        if let EventState::Captured(position) = state {
            return Err(self.invalidate_capture(position.capture, Error::CapturedEvent));
        }
        self.check_unsafe_call()?;
        self.complete_events(context, &self.machine().session());
        Ok(self.event(handle)?.state)
    }

    /// Returns the wall time at which an event with timing completed.
    pub fn event_timestamp(&mut self, handle: Handle) -> Result<Nanos> {
        require(self.event(handle)?.has_timing, Error::InvalidHandle)?;
        match self.query_event(handle)? {
            EventState::Completed(wall) => Ok(wall),
            EventState::Queued(_) => Err(Error::NotReady),
            _ => Err(Error::InvalidHandle),
        }
    }

    /// Makes a resolved stream's later work wait for an event.
    ///
    /// Contexts have separate clocks, so a stream cannot wait for an event of another context. In that case
    /// this returns a fence, and the calling thread must wait for it instead.
    pub fn make_stream_wait(&mut self, stream: Handle, event: Handle) -> Result<Option<Fence>> {
        let Event { context, state, .. } = *self.event(event)?;
        match (state, self.streams[&stream].capture) {
            (EventState::Captured(position), _) => self.join_capture(stream, position)?,
            (EventState::Unrecorded, _) | (EventState::Completed(_), None) => {}
            (_, Some(position)) => {
                return Err(self.invalidate_capture(position.capture, Error::CaptureIsolation));
            }
            (EventState::Queued(reading), None) if context == self.streams[&stream].context => {
                self.extend_stream(stream, reading)?;
            }
            (EventState::Queued(reading), None) => return Ok(Some(Fence { context, reading })),
        }
        Ok(None)
    }

    /// Gives a timestamp to each event that a context's clock has reached.
    ///
    /// The card remembers only a context's latest runs, so this is also called whenever new work is queued.
    pub fn complete_events(&mut self, context: Handle, session: &Session) {
        let Some(context) = self.contexts.get_mut(&context) else { return };
        while let Some(&Reverse((reading, handle))) = context.queue.events.peek()
            && let Some(wall) = session.wall_time_of(context.id, reading)
        {
            context.queue.events.pop();
            // The event may have been destroyed, or recorded again, since this entry was queued.
            if let Some(event) = self.events.get_mut(&handle)
                && event.state == EventState::Queued(reading)
            {
                event.state = EventState::Completed(wall);
            }
        }
    }

    /// Counts a call on the card, so that a test can see how often the shim uses events.
    pub fn count_event_call(&mut self, handle: Handle) -> Result {
        let context = self.event(handle)?.context;
        let context = self.context(context)?.id;
        self.machine().session().count_event_call(context);
        Ok(())
    }

    /// Puts an event at the end of a stream that is not being captured, and returns its new state.
    fn queue_event(&mut self, handle: Handle, stream: Handle) -> Result<EventState> {
        let Fence { context, mut reading } = self.end_of_stream(stream)?;
        let (settings, mut session) = (self.machine().settings(), self.machine().session());
        self.complete_events(context, &session);
        let (id, has_timing) = (self.context(context)?.id, self.event(handle)?.has_timing);
        let clock = session.clock(id);
        let is_stream_idle = reading <= clock;
        if is_stream_idle && (!has_timing || settings.immediate_events) {
            return Ok(EventState::Completed(session.now()));
        }
        if has_timing {
            // The event takes at least a nanosecond, so that it always has to wait for its context's turn.
            reading = reading.saturating_add(settings.event_ns).max(clock + settings.event_ns.max(1));
            session.queue_until(id, reading);
            self.extend_stream(stream, reading)?;
        }
        self.context(context)?.queue.events.push(Reverse((reading, handle)));
        Ok(EventState::Queued(reading))
    }
}
