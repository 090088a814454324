//! What happens to a call that does not fit under the cap: the error that the program gets, and the message in the
//! log. Each `what` names the request in that message, such as "an allocation".

use std::sync::atomic::Ordering::Relaxed;

use aliquot_share::Bytes;
use aliquot_share::time::SECOND;

use super::peak;
use crate::base::clock::{self, RateLimit};
use crate::base::outcome::{Outcome, Stop};
use crate::base::status::Status;
use crate::state::memory::Account;

/// Says that a call has already run, and has taken the tenant past its cap.
#[must_use]
pub struct Overdraft<'a> {
    pub account: &'a Account,
    /// What the call took.
    pub size: Bytes,
}

impl Overdraft<'_> {
    /// Refuses the call if `undo` can reverse it. Otherwise the call succeeds, and later calls are refused.
    pub fn undo(self, what: &str, undo: impl FnOnce() -> Outcome) -> Outcome {
        match undo() {
            Ok(()) => Err(out_of_memory(self.account, what, self.size)),
            Err(_) => Ok(()),
        }
    }

    /// Lets a launch succeed, since it cannot be undone. The process can load no new code until there is room again.
    pub fn accept(self) {
        self.account.is_overdrawn.store(true, Relaxed);
        peak::update(self.account, &mut self.account.state.lock());
        log::warn!(
            "the driver took {} MiB for a launch, which puts the tenant past the share; \
             allocations will fail until memory is freed",
            self.size.mib()
        );
    }
}

/// Counts and logs a refusal, and returns the error for the program. `size` is zero if only the driver knows it.
#[cold]
pub fn out_of_memory(account: &Account, what: &str, size: Bytes) -> Stop {
    static REPORT: RateLimit = RateLimit::new(10 * SECOND);
    account.counters.note_refusal();
    if REPORT.allows(clock::now()) {
        let of_size =
            if size.0 > 0 { format!(" of {} MiB", size.0.div_ceil(1 << 20)) } else { String::new() };
        let (held, cap) = (account.held_by_tenant().mib(), account.cap().unwrap_or_default().mib());
        log::warn!("out of memory: refused {what}{of_size}, with {held} MiB in use of a {cap} MiB share");
    }
    Stop::Fail(Status::CUDA_OUT_OF_MEMORY)
}

/// Fails if a policy forbids the account's card.
pub fn require_access(account: &Account) -> Outcome {
    static REPORT: RateLimit = RateLimit::new(10 * SECOND);
    if !account.is_denied() {
        return Ok(());
    }
    // A claim that has just failed on the fast path may still be in the ledger. Publishing again withdraws it.
    account.publish(&account.state.lock());
    if REPORT.allows(clock::now()) {
        log::error!("device {} is not among the cards in this tenant's policy", account.usage.device.0);
    }
    Err(Stop::Fail(Status::CUDA_NOT_PERMITTED))
}
