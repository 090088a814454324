//! The state behind the cores share. `aliquot_share::limiter` makes the decisions, and `ops::compute` drives it.
//!
//! Each card whose time is limited has a [`CardLimiter`], and each context has a [`Timer`].

mod busy_rates;
mod card_limiter;
mod card_reader;
mod monitor;
mod neighbours;
mod timer;
mod trace;

pub use busy_rates::BusyRates;
pub use card_limiter::CardLimiter;
pub use monitor::MonitorState;
pub use timer::Timer;
