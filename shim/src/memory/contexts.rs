//! Admits contexts. The tenant's earlier ones say what to reserve for the next.

use std::sync::Once;

use aliquot_share::Bytes;

use super::{Account, Owner};
use crate::driver::Status;
use crate::driver::cuda::{self, ContextHandle, GreenContext};
use crate::hooks::{Outcome, Stop};

/// Charged for a context that cannot be measured. Most are smaller.
const ASSUMED_SIZE: Bytes = Bytes::from_mib(512);

pub fn admit(
    account: &Account,
    owner: Owner,
    create: impl FnOnce() -> Outcome<ContextHandle>,
    undo: impl FnOnce(ContextHandle) -> Result<(), Status>,
) -> Outcome<ContextHandle> {
    const WHAT: &str = "a context";
    let ledger = &account.tenant.ledger;
    account.require_access()?;
    account.settle();
    let reservation = account.reserve(WHAT, ledger.smallest_context(account.card))?;
    let (others, measurement) =
        (account.gauge.nvml.map(|nvml| nvml.listed_pids()).unwrap_or_default(), account.measure(Some(owner)));

    let handle = create()?;
    account.identify_process(handle, &others);
    let quiet = reservation.await_quiet();
    let outcome = reservation.spend(|state| {
        let (before, known) = (state.books.total(), ledger.smallest_context(account.card));
        let is_measured = handle.while_current(|| account.conclude(state, measurement)).unwrap_or(false);
        let growth = Bytes(state.books.total().0.saturating_sub(before.0));
        // A context that seems to be free was measured while something else ended.
        if is_measured && growth.0 > 0 && state.in_flight == 0 {
            ledger.note_context(account.card, growth);
        }
        let size = match (known, growth) {
            // The rest may be another thread's, so it must be free to go.
            (Bytes(1..), _) if account.gauge.member.driver_pid().is_some() => known.min(growth),
            (_, Bytes(1..)) if is_measured => growth,
            _ => assumed_size(account, handle, before),
        };
        ledger.note_context(account.card, if known.0 == 0 { size } else { known });
        state.books.itemise_context(owner, size, size.min(growth));
    });
    drop(quiet);
    warn_without_figures(account);
    let destroy = || account.end_context(owner, || undo(handle).map(|()| true).map_err(Stop::Fail)).map(drop);
    outcome.or_else(|overdraft| overdraft.undo(account, WHAT, destroy)).map(|()| handle)
}

/// A context is no larger than all that is on the card and not in the tenant's books.
fn assumed_size(account: &Account, context: ContextHandle, own: Bytes) -> Bytes {
    let booked = account.gauge.member.held_by_others(account.card).0.saturating_add(own.0);
    let in_use = context.while_current(cuda::memory_in_use).flatten().ok();
    let unexplained = in_use.and_then(|in_use| in_use.0.checked_sub(booked)).filter(|&bytes| bytes > 0);
    unexplained.map_or(ASSUMED_SIZE, |bytes| Bytes(bytes).min(ASSUMED_SIZE))
}

fn warn_without_figures(account: &Account) {
    static REPORT: Once = Once::new();
    if account.cap().is_some() && account.gauge.member.driver_pid().is_none() {
        REPORT.call_once(|| {
            log::warn!("NVML has no figure for this process, so contexts and code are judged by the card's free memory")
        });
    }
}

/// A green context takes memory on top of the primary one, whose books are those of `owner`.
pub fn admit_green(
    account: &Account,
    owner: Owner,
    create: impl FnOnce() -> Outcome<GreenContext>,
) -> Outcome<GreenContext> {
    let measurement = account.measure(Some(owner));
    let green = create()?;
    let destroy = || end_green(account, Some(owner), || green.destroy().map_err(Stop::Fail));
    let outcome = account.reserve_nothing().spend_measured(measurement, |_| ());
    outcome.or_else(|overdraft| overdraft.undo(account, "a green context", destroy)).map(|()| green)
}

pub fn end_green(account: &Account, owner: Option<Owner>, destroy: impl FnOnce() -> Outcome) -> Outcome {
    account.release(owner, destroy, |_| ())
}
