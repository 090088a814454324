//! Enforces the memory cap, for every kind of memory alike. `ops::memory` and `ops::context` apply it to each kind.
//!
//! A call that takes memory goes through three steps:
//!
//! 1. [`reserve`] claims the expected size in the ledger, or refuses the call if the tenant has no room.
//! 2. The driver runs the call. If it fails, dropping the [`Reservation`] returns the claim.
//! 3. The reservation is committed, which records what the call really took. If only the driver knows that,
//!    [`measure`] asks it. A call that took too much gives an [`Overdraft`], and is undone.
//!
//! The driver can also take memory past the hooks. [`recount`] finds such memory by asking NVML.

pub mod identify;
pub mod measure;
mod peak;
pub mod recount;
pub mod refusal;
mod reservation;
pub mod reserve;
pub mod room;

pub use refusal::Overdraft;
pub use reservation::Reservation;
