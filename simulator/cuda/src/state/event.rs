//! An event, and the states that it goes through. `ops::event` moves it between them.

use aliquot_simulator::Nanos;

use crate::base::handle::Handle;
use crate::state::capture::Position;

/// Holds an event.
pub struct Event {
    pub context: Handle,
    pub has_timing: bool,
    pub state: EventState,
}

/// Says what has become of an event's latest record.
#[derive(Clone, Copy, PartialEq)]
pub enum EventState {
    /// The event has never been recorded.
    Unrecorded,
    /// The event completes when its context's clock reaches this reading.
    Queued(Nanos),
    /// The event completed at this wall time.
    Completed(Nanos),
    /// The event was recorded at this position in a capture.
    Captured(Position),
}
