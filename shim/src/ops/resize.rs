//! Puts the limits into force on each card, both at first and whenever a policy file changes.
//!
//! A background thread polls the files, because the hot paths cannot afford even to read the clock. The same thread
//! makes the recounts of memory that were deferred.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::accounting::recount;
use crate::base::{clock, epoch, thread};
use crate::state::card::Card;
use crate::state::compute::CardLimiter;
use crate::state::policy_watcher::PolicyWatcher;
use crate::state::tenant::Tenant;

/// Passes the tenant's present limits to a card's account and limiter, if the limits have changed.
pub fn apply_limits(tenant: &Tenant, card: &Card) {
    let mut in_force = card.limits.lock();
    let limits = tenant.limits.on_card(card.facts);
    if in_force.as_ref() == Some(&limits) {
        return;
    }
    log::debug!("on {} the limits are now {limits:?}", card.facts.uuid);
    card.account.set_cap(limits.cap, limits.is_denied);
    if let Some(limiter) = card.limiter.get() {
        limiter.reconfigure(&card.account, &limits);
    } else if limits.is_time_limited() {
        let board = tenant.limits.board.as_deref();
        card.limiter.set(CardLimiter::new(&card.account, card.facts.uuid, board, &limits));
        tenant.contexts.inform_limiter(card);
    }
    // A thread that launched while there was no limit has an unlimited budget, which must end now.
    epoch::invalidate_caches();
    *in_force = Some(limits);
}

/// Starts the thread that watches the policy files, unless it has been started already.
pub fn start_watching(tenant: &'static Tenant) {
    if tenant.limits.watcher.claim_thread()
        && let Err(error) = thread::spawn(move || watch(tenant))
    {
        log::warn!("cannot start a thread ({error}), so this process will not follow changes to its share");
    }
}

fn watch(tenant: &Tenant) {
    while !is_last_thread() {
        clock::sleep(PolicyWatcher::INTERVAL);
        thread::work(|| {
            tenant.limits.refresh();
            tenant.cards.in_use().for_each(|card| apply_limits(tenant, card));
            tenant.accounts().for_each(recount::run_deferred);
        });
    }
}

/// Returns whether all the program's own threads have ended. That happens if its main thread calls `pthread_exit`,
/// and the process must then not be kept alive by this thread.
fn is_last_thread() -> bool {
    // The first link is unreadable once the main thread has ended. The folder has two links of its own, one for the
    // ended main thread, and one for this thread.
    fs::read_link("/proc/self/exe").is_err()
        && fs::metadata("/proc/self/task").is_ok_and(|dir| dir.nlink() == 4)
}
