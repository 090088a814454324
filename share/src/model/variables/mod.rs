//! The share that a process's environment variables ask for, in aliquot's spelling or in HAMi's.
//!
//! Variables apply on top of the policies, so they can only tighten a limit.

mod error;
mod hami;
mod parse;

pub use error::Error;
pub use hami::Hami;
pub use parse::Variables;
