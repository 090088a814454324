//! Finds memory that the driver has taken past the hooks, by asking NVML what the process holds.
//!
//! That query is expensive, so the account's `RecountSchedule` decides whether to make it now, later or not at all.
//! Each `in_use` here is the whole card's usage according to CUDA, if that is known.

use std::sync::atomic::Ordering::Relaxed;

use aliquot_share::Bytes;

use super::refusal::Overdraft;
use super::{measure, peak};
use crate::base::{clock, thread};
use crate::state::memory::schedule::{Recount, Urgency};
use crate::state::memory::{Account, AccountState};

/// Returns what the whole tenant holds, after a recount if the card's usage has changed unexpectedly.
pub fn held_by_tenant(account: &Account, in_use: Option<Bytes>) -> Bytes {
    if is_needed_now(account, in_use, Urgency::Everything) {
        measure::recount_now(account);
        note_done(account, in_use);
    }
    account.held_by_live_processes()
}

/// Makes the next allocation recount first, since the work that the program waited for may have taken memory.
///
/// On a card that can access pageable memory, kernels can take memory without any later allocation. There, a recount
/// is also scheduled if the card's usage has changed.
pub fn after_waiting(account: &Account) {
    // A process that has no policy file has no watcher thread to make deferred recounts.
    run_deferred(account);
    let may_grow = account.cap().is_some() && account.usage.device.has_pageable_access();
    let in_use = may_grow.then(|| account.usage.of_card_by_cuda()).flatten();
    let Some(mut state) = account.state.try_lock() else { return };
    state.recount_above = 0;
    if in_use.map(|in_use| gap(&state, in_use)).is_some_and(|gap| state.schedule.observe(gap)) {
        drop(state);
        defer(account);
    }
}

/// Leaves a recount to the next allocation or to the watcher thread, whichever comes first.
pub fn defer(account: &Account) {
    thread::pause_at_exit();
    let mut state = account.state.lock();
    state.schedule.is_due = true;
    state.recount_above = 0;
}

/// Makes the deferred recount, if there is one. It asks only NVML, so a thread with no context can call it.
pub fn run_deferred(account: &Account) {
    if !account.state.try_lock().is_some_and(|state| state.schedule.is_due) {
        return;
    }
    let growth = account.change(|state| {
        let before = state.allocations.total();
        if let Some(reported) = measure::report(account, state) {
            state.allocations.reconcile(reported, state.in_flight, false);
        }
        // A call in flight can hide growth, so the recount must then be repeated.
        state.schedule.is_due = state.in_flight > 0;
        Bytes(state.allocations.total().0 - before.0)
    });
    if growth.0 == 0 {
        return;
    }
    let is_over = account.cap().is_some_and(|cap| account.held_by_live_processes() > cap);
    if is_over && !account.is_overdrawn.load(Relaxed) {
        Overdraft { account, size: growth }.accept();
    }
    peak::update(account, &mut account.state.lock());
}

/// Returns whether the caller must recount now. If the schedule says "later", this defers the recount.
pub(super) fn is_needed_now(account: &Account, in_use: Option<Bytes>, urgency: Urgency) -> bool {
    let Some(in_use) = in_use.filter(|_| account.member().driver_pid().is_some()) else { return true };
    let mut state = account.state.lock();
    let gap = gap(&state, in_use);
    let recount = state.schedule.decide(gap, account.room(), urgency, clock::now());
    drop(state);
    if recount == Recount::Later {
        defer(account);
    }
    recount == Recount::Now
}

/// Tells the schedule of a recount. `in_use` must be from before NVML was asked, so that any growth in between shows
/// as a change next time.
pub(super) fn note_done(account: &Account, in_use: Option<Bytes>) {
    let mut state = account.state.lock();
    let is_complete = state.in_flight == 0 && account.releases.in_progress() == 0;
    if let Some(in_use) = in_use.filter(|_| is_complete) {
        let gap = gap(&state, in_use);
        state.schedule.note_recount(gap, clock::now());
    }
}

/// Returns how far the whole card's usage exceeds this process's allocations.
fn gap(state: &AccountState, in_use: Bytes) -> i64 {
    in_use.0 as i64 - state.allocations.total().0 as i64
}
