//! The public names of release 0.1 that have since changed, kept so that programs written against them still build.
//!
//! Nothing in aliquot uses them. Each is a deprecated alias or a thin wrapper.

mod ledger;
pub mod pacing;
