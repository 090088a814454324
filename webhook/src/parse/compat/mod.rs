//! Accepts pods that were written for HAMi, Volcano or KAI, when the operator gives `--compatibility`.
//!
//! `hami`, `volcano` and `kai` each read one system's keys into a `CompatShare`. `translate` then rewrites
//! the pod to use aliquot's own annotations, so the rest of the webhook knows nothing of the other systems.

mod common;
mod hami;
mod kai;
mod translate;
mod volcano;

pub use translate::translate;
