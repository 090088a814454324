//! CUDA contexts. Nearly every call is made in one, and the context decides which card is charged.
//!
//! `lookup` finds the context of a call. `lifecycle` and `primary` follow contexts as they are created and destroyed,
//! and `admit` charges each new one to the memory cap.

mod admit;
pub mod lifecycle;
mod lookup;
pub mod primary;

pub use lookup::{current, current_account, current_id, of_stream};
