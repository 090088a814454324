//! The limits that a process is really held to, once all its policies and variables are combined.
//!
//! The shim enforces these limits, and `doctor`, `top` and `set` report them. They all use this module, so they
//! cannot disagree. There are three steps:
//!
//! 1. [`ProcessEnv`] finds a process's policy files, variables, ledger and board.
//! 2. [`Sources`] holds what those files and variables say.
//! 3. [`Sources::on_card`] combines them into the [`EffectiveLimits`] on one card.

mod environment;
mod limits;

pub use environment::{Error, ProcessEnv};
pub use limits::{CardFacts, EffectiveLimits, Qos, Sources};

#[cfg(test)]
mod tests;
