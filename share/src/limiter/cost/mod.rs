//! Estimates how much card time each launch takes, by timing some launches with pairs of events.
//!
//! `sampler` picks the launches to time, and `timeline` turns their events into spans on the host's clock. `model`
//! keeps one `estimate` for each kind of launch. `overlap` and `collective` handle two cases in which a launch's
//! timing is more than its cost.

mod collective;
mod estimate;
mod model;
mod overlap;
mod sampler;
mod timeline;

pub use estimate::Timing;
pub use model::{CostModel, LaunchKey, Learned, MAX_KEYS, Prediction};
pub use overlap::Overlap;
pub use sampler::{Sampling, TimingSampler};
pub use timeline::{Ran, Stamps, Timeline};
