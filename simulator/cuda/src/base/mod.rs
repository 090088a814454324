//! The lowest layer: types and helpers that know nothing of the driver's state.

#[macro_use]
pub mod export;

pub mod abi;
pub mod error;
pub mod fault;
pub mod handle;
pub mod host_cost;
pub mod machine;
pub mod thread;
