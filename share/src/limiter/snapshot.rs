//! The records that `ALIQUOT_TRACE` writes: the limiter's decisions and their inputs, one line of JSON each.

use serde::{Deserialize, Serialize};

use super::activity::CardLoad;
use super::sharing::CardReading;
use crate::model::effective::Qos;
use crate::model::time::Nanos;

/// A trace stops growing at this size, which is hours of a busy process.
pub const MAX_TRACE_BYTES: u64 = 256 << 20;

/// Why a launch waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// The tenant has used its share.
    Tokens,
    /// Another greedy process has its turn.
    Turn,
    /// A long launch is being timed with the card to itself.
    Quiet,
    /// A process of high priority has work.
    Priority,
    /// The process has no booking, and a booked neighbour is short of its share.
    Floor,
    /// The process has enough work queued.
    Queue,
    /// The first timing of the kernel has not arrived.
    Estimate,
}

impl Reason {
    /// Returns whether the wait enforces the share or the priority. The other waits are for the process's own work.
    pub fn is_throttle(self) -> bool {
        !matches!(self, Self::Queue | Self::Estimate)
    }
}

/// One line of a trace.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TraceLine {
    /// The process's PID in its own PID namespace.
    pub pid: u32,
    /// The card's UUID.
    pub card: String,
    /// When the event happened, on the monotonic clock.
    pub at: Nanos,
    /// What happened.
    #[serde(flatten)]
    pub event: Event,
}

impl std::fmt::Display for TraceLine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| std::fmt::Error)?)
    }
}

/// What a trace records. All times are in nanoseconds.
#[allow(missing_docs, reason = "docs/tracing.md has a table of the fields")]
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// The limits were set or changed. `cores` is the tightest share, in percent.
    Limits { version: String, cores: Option<f64>, qos: Qos },
    /// A launch went after waiting for `length`. `reason` is the last thing that it waited for.
    Wait { reason: Reason, length: Nanos, cost: Nanos, queued: Nanos },
    /// A timing arrived, and the charge for its launch was corrected from `charged` to `cost`.
    Timing { code: usize, length: Nanos, is_clean: bool, charged: Nanos, cost: Nanos, estimate: Nanos },
    /// This process read NVML.
    Nvml { reading: CardReading },
    /// The state of the limiter, and its totals since the last snapshot.
    Snapshot(Snapshot),
}

/// See [`Event::Snapshot`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    /// The length of time since the previous snapshot.
    pub length: Nanos,
    /// The card time that was charged in that time.
    pub charged: i64,
    /// The number of launches in that time.
    pub launches: u64,
    /// How long the next launch would wait for tokens.
    pub debt: Nanos,
    /// The estimated work that is queued on the card.
    pub queued: Nanos,
    /// How much of its share the process could not get, in thousandths.
    pub shortfall: u64,
    /// The largest such figure among its neighbours.
    pub others_shortfall: u64,
    /// Whether the process takes turns.
    pub is_greedy: bool,
    /// How many neighbours on the board have recently had work.
    pub neighbours: usize,
    /// The latest reading of NVML.
    pub load: CardLoad,
    /// The correction from NVML that is added to the estimate of every launch.
    pub correction: i64,
}
