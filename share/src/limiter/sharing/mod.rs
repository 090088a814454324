//! How a process shares a time-sliced card with others.
//!
//! `turns` decides who has the card next, `quiet` arranges pauses for timing long launches, and `unmanaged` detects
//! the processes that take part in neither.

mod quiet;
mod turns;
mod unmanaged;

pub use quiet::Quiet;
pub use turns::Turns;
pub use unmanaged::{CardReading, UnmanagedWatch};
