//! What one process holds on one card. This is pure bookkeeping, which calls no driver and touches no ledger.
//!
//! [`Allocations`] adds up linear memory, pools, other items and the driver's overhead. An account keeps that
//! total in step with the ledger.

mod linear;
mod page;
mod pools;
mod table;
mod totals;

pub use linear::{Allocation, Linear};
pub use page::{PAGE, whole_pages};
pub use pools::PoolId;
pub use totals::{Allocations, Item};
