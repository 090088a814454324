//! Everything that the limiter knows about one process on one card, and the decisions that it makes from that.
//!
//! `data` has the fields. `admit` decides whether a `request` may go, and `launch` accounts for it. `learn` takes in
//! timings, `tick` takes in the board and NVML, and `publish` tells the neighbours what this process is doing.

mod admit;
mod data;
mod launch;
mod learn;
mod publish;
mod request;
mod tick;

pub use data::{LimiterConfig, State};
pub use publish::Awaited;
pub use request::{Admission, Request, Step};
