//! The lowest layer: the clock, threads, ranked locks, the dynamic loader and the shim's own calls to the
//! driver. Nothing here knows about a tenant or a share, and nothing here imports another layer.

pub mod clock;
pub mod driver;
pub mod epoch;
pub mod loader;
pub mod lock;
pub mod logging;
pub mod outcome;
#[cfg(test)]
pub mod signature;
pub mod status;
pub mod thread;
pub mod thread_slot;
