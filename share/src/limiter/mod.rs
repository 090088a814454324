//! The limiter, which holds a tenant to a share of a card's time. `docs/limiter.md` explains it with examples.
//!
//! A card runs one process at a time, in slices, and nothing can stop a kernel that has been launched. So
//! the limiter can only delay launches. It rests on three ideas.
//!
//! 1. **Estimate** what each launch costs (`cost`). Some launches are timed with a pair of events. Such a
//!    timing includes any slice that a neighbour had meanwhile, so the estimate is the mean of the clean
//!    timings, in which nobody else had work. Without those, it leaves out the timings that were interrupted.
//! 2. **Charge** the estimate to a token bucket before the launch (`bucket`). A launch waits while the bucket is
//!    in debt. Threads take tokens in small batches (`budget`), so most launches never reach the limiter.
//! 3. **Take turns** with other greedy processes (`sharing`), through the files on the board (`activity`). That
//!    makes timings clean, avoids most context switches, and divides a full card in proportion to the shares.
//!
//! NVML never says what one process has used. It shows whether unmanaged processes are on the card
//! (`sharing::unmanaged`), and calibrates the events while a process is alone (`reconcile`). Burst and priority
//! are in `qos`, and the named constants are in `tuning`.
//!
//! Nothing here reads a clock or calls a driver: [`Limiter`] gets all of that from a [`Host`].

mod account;
mod activity;
mod bucket;
mod budget;
mod cost;
mod engine;
mod qos;
mod queue;
mod reconcile;
mod record;
mod sharing;
mod snapshot;
mod state;
pub mod tuning;

pub use activity::{BoardFile, CardLoad, Extension, Peer};
pub use bucket::TokenBucket;
pub use budget::{Grant, LocalBudget, Shape, Spent};
pub use cost::{LaunchKey, MAX_KEYS, Ran, Stamps, Timeline};
pub use engine::{Host, Limiter};
pub use queue::TimingId;
pub use record::{ActivityRecord, Demand, Heading, History, Identity};
pub use sharing::CardReading;
pub use snapshot::{Event, MAX_TRACE_BYTES, Reason, Snapshot, TraceLine};
pub use state::{Admission, Awaited, LimiterConfig, Request, Step};

pub use crate::model::effective::Qos;
