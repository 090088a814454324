//! Memory that is claimed in the ledger while a driver call runs, and the ways to commit it afterwards.
//! `reserve` makes most reservations.

use std::mem::ManuallyDrop;
use std::time::Duration;

use aliquot_share::Bytes;

use super::measure::{self, Measurement};
use super::refusal::Overdraft;
use super::room::{IN_FLIGHT_TIMEOUT, retry_briefly, try_making_room};
use super::{peak, recount};
use crate::base::lock::MutexGuard;
use crate::base::shield::Shield;
use crate::state::lock_order::Draining;
use crate::state::memory::allocations::{Allocation, Allocations, Linear};
use crate::state::memory::schedule::Urgency;
use crate::state::memory::{Account, AccountGuard, AccountState};

/// Holds a claim on the ledger for one call in flight. Dropping it returns the claim.
pub struct Reservation<'a> {
    pub account: &'a Account,
    size: u64,
}

/// Says whether what a call took fits under the cap.
pub type Committed<'a> = Result<(), Overdraft<'a>>;

impl<'a> Reservation<'a> {
    /// Wraps `size` bytes that the caller has already claimed in the ledger.
    #[inline(always)]
    pub(super) fn of_claimed(account: &'a Account, state: &mut AccountState, size: Bytes) -> Self {
        state.in_flight += size.0;
        Self { account, size: size.0 }
    }

    /// Returns a reservation of nothing, for a call whose size cannot be predicted.
    pub fn empty(account: &'a Account) -> Self {
        Self { account, size: 0 }
    }

    /// Stops tracking a linear allocation that is about to be freed, and keeps its bytes reserved until the free is
    /// done. It must be removed first, because another thread may get the same address as soon as the driver frees it.
    #[inline(always)]
    pub fn for_freeing(account: &'a Account, address: u64) -> Option<(Allocation, Self)> {
        let mut state = account.state.lock();
        let before = state.allocations.linear.total();
        let allocation = state.allocations.linear.remove(address)?;
        let size = Bytes(before - state.allocations.linear.total());
        Some((allocation, Self::of_claimed(account, &mut state, size)))
    }

    pub fn size(&self) -> Bytes {
        Bytes(self.size)
    }

    /// Waits briefly for other threads' calls to end, because they could hide growth from a measurement. New calls
    /// wait while the returned guard is held.
    pub fn wait_for_other_calls(&self) -> Option<MutexGuard<'a, Draining, ()>> {
        let draining = self.account.draining.try_lock_for(Duration::from_nanos(IN_FLIGHT_TIMEOUT));
        retry_briefly(|| {
            let mut state = self.account.state.lock();
            // This sends new reservations to the slow path, which is where they wait for `draining`.
            state.recount_above = 0;
            (state.in_flight == self.size).then_some(())
        });
        draining
    }

    /// Records what the call took with `change`, and ends the reservation in the same step.
    pub fn commit(self, change: impl FnOnce(&mut AccountState)) -> Committed<'a> {
        let Self { account, size } = *ManuallyDrop::new(self);
        let mut state = account.state.lock();
        let before = state.held();
        state.in_flight -= size;
        change(&mut state);
        if state.held() > before {
            return commit_excess(account, state, before, Bytes(size));
        }
        account.publish(&state);
        peak::update_if_exceeded(account, &mut state);
        Ok(())
    }

    /// Does the same as [`Self::commit`] in fewer instructions, for a call that changes only linear memory.
    #[inline(always)]
    pub fn commit_linear(self, change: impl FnOnce(&mut Linear)) -> Committed<'a> {
        let Self { account, size } = *ManuallyDrop::new(self);
        let mut state = account.state.lock();
        let covered = state.allocations.linear.total() + size;
        change(&mut state.allocations.linear);
        state.in_flight -= size;
        if let Some(excess @ 1..) = state.allocations.linear.total().checked_sub(covered) {
            let before = Bytes(state.held().0 - excess);
            return commit_excess(account, state, before, Bytes(size));
        }
        account.publish(&state);
        peak::update_if_exceeded(account, &mut state);
        Ok(())
    }

    /// Commits a call that used pools. `track` records its allocations, and the driver reports the pools' sizes.
    pub fn commit_pools(self, track: impl FnOnce(&mut Allocations)) -> Committed<'a> {
        let account = self.account;
        self.commit(|state| {
            track(&mut state.allocations);
            measure::refresh_pools(account, state, false);
        })
    }

    /// Commits a measured call. `track` records the part whose size is known, and the rest counts as overhead.
    pub fn commit_measured(
        self,
        measurement: Measurement,
        track: impl FnOnce(&mut Allocations),
    ) -> Committed<'a> {
        let account = self.account;
        let _draining = self.wait_for_other_calls();
        self.commit(|state| {
            track(&mut state.allocations);
            measurement.finish(account, state);
        })
    }

    /// Commits a call that may have loaded code. Such calls are frequent and most take nothing, so the schedule
    /// decides whether to finish the measurement. The reservation must be empty.
    pub fn commit_code(self, measurement: Measurement, urgency: Urgency) -> Committed<'a> {
        let account = self.account;
        let in_use = if measurement.has_reading() { None } else { account.usage.of_card_by_cuda() };
        if recount::is_needed_now(account, in_use, urgency) {
            self.commit_measured(measurement, |_| ())?;
            recount::note_done(account, in_use);
        }
        Ok(())
    }
}

impl Drop for Reservation<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.size > 0 {
            self.account.change(|state| state.in_flight -= self.size);
        }
    }
}

/// Finishes a commit in which the call took more than was `reserved`. The process held `before` with the reservation.
#[inline(never)]
fn commit_excess<'a>(
    account: &'a Account,
    state: AccountGuard,
    before: Bytes,
    reserved: Bytes,
) -> Committed<'a> {
    let _shield = Shield::raise();
    let excess = Bytes(state.held().0 - before.0);
    // The excess is claimed before it is published. If processes race, those that fit then succeed, and only the
    // others are undone.
    let fits = account.try_claim(before, excess);
    account.publish(&state);
    drop(state);
    let is_under_cap = || account.cap().is_none_or(|cap| account.held_by_tenant() <= cap).then_some(());
    if !fits && try_making_room(account, is_under_cap).is_none() {
        return Err(Overdraft { account, size: Bytes(excess.0 + reserved.0) });
    }
    peak::update(account, &mut account.state.lock());
    Ok(())
}
