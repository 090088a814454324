//! The properties of a simulated card and its driver that can affect the limiter.

use aliquot_share::time::*;

#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    /// How long one process keeps the card while another has work.
    pub slice: Nanos,
    /// The time that the card loses when it switches between processes.
    pub switch: Nanos,
    /// How often NVML's figures change.
    pub sample_period: Nanos,
    pub samples: Samples,
    pub pids: Pids,
    /// Whether an event on an idle stream gets its timestamp at once, and not when its context has the card.
    pub stamps_at_once: bool,
    /// The card time between two kernels, and the card time of one event.
    pub gap: Nanos,
    pub event: Nanos,
    /// The host's time for a launch, and for recording an event.
    pub launch_call: Nanos,
    pub event_call: Nanos,
    /// Whether the driver can time kernels with events.
    pub has_events: bool,
    /// Whether different tenants share a board. The processes of one tenant always do.
    pub has_board: bool,
}

impl Hardware {
    /// The figures that were measured on an H200.
    pub const H200: Self = Self {
        slice: 2090 * MICROSECOND,
        switch: 150 * MICROSECOND,
        sample_period: 200 * MILLISECOND,
        samples: Samples::NameOne,
        pids: Pids::Own,
        stamps_at_once: false,
        gap: 1500,
        event: 1400,
        launch_call: 4400,
        event_call: 1800,
        has_events: true,
        has_board: true,
    };
}

/// Which processes get a per-process sample from NVML.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Samples {
    /// Each process that had the card during the period.
    True,
    /// Only the process that had the card last.
    NameOne,
    /// None, because the driver does not support samples.
    Missing,
}

/// Which PIDs NVML shows to a process in a container.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pids {
    /// Process lists and samples show every process, under the host's PID.
    Host,
    /// Lists show only the caller, under its PID in the container. Samples show the host's PIDs.
    OwnInLists,
    /// As above, but the caller's own samples also show its PID in the container.
    Own,
}
