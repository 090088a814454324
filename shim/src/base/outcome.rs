//! The result type of every operation. `hooks` turns an [`Outcome`] into the status that the program gets.

use std::fmt::Display;

use aliquot_share::time::SECOND;

use super::clock::{self, RateLimit};
use super::status::Status;

/// Holds an operation's value, or the reason why it ended early.
pub type Outcome<T = ()> = Result<T, Stop>;

/// Says why an operation ended early, and so what the hook must do next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    /// The shim has nothing to do for this call, so the hook passes it to the driver. Return this only while
    /// the program's call has not been made, or the driver would get it twice.
    Bypass,
    /// The hook returns this status, which comes from the driver or from the shim.
    Fail(Status),
    /// The share cannot be enforced, so the hook refuses the call. [`unenforceable`] has logged the cause.
    Unenforceable,
}

/// Logs why the share cannot be enforced, and returns the `Stop` that fails the call. The shim never lets a
/// program run without its limits.
pub fn unenforceable(cause: impl Display) -> Stop {
    static REPORT: RateLimit = RateLimit::new(10 * SECOND);
    if REPORT.allows(clock::now()) {
        log::error!("the share cannot be enforced, so the GPU is not available: {cause}");
    }
    Stop::Unenforceable
}
