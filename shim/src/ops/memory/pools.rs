//! Stream-ordered memory, which comes from pools.
//!
//! The tenant is charged for what a pool has reserved. A pool grows in steps, keeps the memory that is freed into it,
//! and may shrink when the program waits for the card or trims the pool.

use std::sync::atomic::Ordering::Relaxed;

use aliquot_share::Bytes;

use super::placement::account_for;
use crate::base::driver::cuda::{self, Placement, PoolHandle, Stream};
use crate::base::outcome::{Outcome, Stop};
use crate::ops::accounting::room::{Trim, trim_pools};
use crate::ops::accounting::{Reservation, measure, reserve};
use crate::ops::context;
use crate::ops::startup::tenant;
use crate::state::memory::Account;
use crate::state::memory::allocations::PoolId;
use crate::state::memory::graphs::{Demand, GraphKey, Node};
use crate::state::tenant::Tenant;

const WHAT: &str = "a stream-ordered allocation";

/// Runs a call that returns a pool's handle, and remembers where that pool's memory is.
pub fn register(placement: Placement, get: impl FnOnce() -> Outcome<PoolHandle>) -> Outcome {
    let tenant = tenant()?;
    let pool = get()?;
    tenant.handles.pools.write().insert(pool, placement);
    Ok(())
}

/// Runs a stream-ordered allocation if the pool's growth fits under the cap. If no `pool` is named, the memory comes
/// from the current pool of the stream's card.
pub fn allocate(
    size: Bytes,
    pool: Option<PoolHandle>,
    stream: Stream,
    allocate: impl FnOnce() -> Outcome<u64>,
) -> Outcome {
    let tenant = tenant()?;
    let account = match pool.and_then(|pool| tenant.handles.pools.read().get(&pool).copied()) {
        Some(placement) => account_for(tenant, placement)?,
        None => &context::of_stream(tenant, stream)?.card.account,
    };
    // A captured allocation takes nothing now. It becomes a node, and is charged when its graph is launched.
    if tenant.captures.includes(stream) {
        let address = allocate()?;
        tenant.handles.graphs.add(GraphKey::capture_on(stream), Node::Allocate { account, address, size });
        return Ok(());
    }
    let current_pool = || tenant.captures.relaxed(|| account.usage.device.current_pool())?.ok();
    let pool = pool.or_else(current_pool).map_or(PoolId::Unknown, PoolId::Named);
    let reservation = reserve_growth(tenant, account, pool, WHAT, Demand { least: size, most: size })?;

    let address = allocate()?;
    let committed = reservation.commit_pools(|allocations| allocations.pools.add(pool, address, size));
    committed.or_else(|overdraft| overdraft.undo(WHAT, || undo_allocation(tenant, account, address, stream)))
}

fn undo_allocation(tenant: &'static Tenant, account: &Account, address: u64, stream: Stream) -> Outcome {
    free(tenant, address, || cuda::free_async(address, stream).map_err(Stop::Fail))?;
    note_queued_free(tenant, stream);
    trim_pools(account, Trim::IdleMemory);
    // The driver may keep the memory until the host has seen the free finish.
    trim_pools(account, Trim::AfterQueuedFrees);
    Ok(())
}

/// Reserves what a pool may grow by to meet a demand.
pub(super) fn reserve_growth<'a>(
    tenant: &Tenant,
    account: &'a Account,
    pool: PoolId,
    what: &str,
    demand: Demand,
) -> Outcome<Reservation<'a>> {
    tenant.handles.has_used_pools.store(true, Relaxed);
    let most = account.change(|state| {
        let pools = &mut state.allocations.pools;
        pools.open(pool);
        // If the pool's idle memory is enough, nothing is reserved, since other threads may need that room meanwhile.
        if pools.least_growth(pool, demand.least) == Bytes(0) {
            Bytes(0)
        } else {
            pools.most_growth(demand.most)
        }
    });
    // A graph that needs no new memory keeps running, even if the cap has been lowered below what the tenant holds.
    if pool == PoolId::Graphs && most == Bytes(0) {
        return Ok(Reservation::empty(account));
    }
    reserve::between(account, what, demand.least, most, |held| held.pools.least_growth(pool, demand.least))
}

/// Runs a call that frees `address`, and untracks the address if it is in a pool. The pool keeps the memory.
pub(super) fn free(tenant: &Tenant, address: u64, free: impl FnOnce() -> Outcome) -> Outcome {
    let removed = tenant
        .accounts()
        .find_map(|account| Some((account, account.state.lock().allocations.pools.remove(address)?)));
    let Some((account, (pool, size))) = removed else { return free() };
    let outcome = free();
    account.change(|state| match outcome {
        Err(_) => state.allocations.pools.add(pool, address, size),
        // A destroyed pool gives memory back as its allocations are freed.
        Ok(()) if pool == PoolId::Unknown => measure::refresh_pools(account, state, true),
        Ok(()) => {}
    });
    outcome
}

/// Records that a free has just been queued in `stream`, so that a later trim can wait for it.
pub(super) fn note_queued_free(tenant: &'static Tenant, stream: Stream) {
    if let Ok(context) = context::of_stream(tenant, stream) {
        context.queued_frees.add(stream);
    }
}

/// Runs a call that may shrink pools, and asks for their new sizes.
pub fn trim(trim: impl FnOnce() -> Outcome) -> Outcome {
    let tenant = tenant()?;
    trim()?;
    for account in tenant.accounts() {
        account.change(|state| measure::refresh_pools(account, state, true));
    }
    Ok(())
}

/// Runs a call that destroys a pool.
pub fn destroy(pool: PoolHandle, destroy: impl FnOnce() -> Outcome) -> Outcome {
    let tenant = tenant()?;
    // The driver refuses to destroy a device's default pool, so that pool must stay tracked.
    if tenant.accounts().any(|account| account.usage.device.default_pool() == Ok(pool)) {
        return Err(Stop::Bypass);
    }
    // The handle is forgotten first, so that no other thread asks the driver about a destroyed pool.
    for account in tenant.accounts() {
        account.change(|state| state.allocations.pools.destroy(PoolId::Named(pool)));
    }
    tenant.handles.pools.write().remove(&pool);
    trim(destroy)
}

/// Asks for the pools' sizes after the program has waited for the card, which is when the driver shrinks them.
pub fn after_waiting(tenant: &Tenant) {
    if !tenant.handles.has_used_pools.load(Relaxed) {
        return;
    }
    for account in tenant.accounts() {
        account.change(|state| {
            state.allocations.pools.clear_unknown();
            measure::refresh_pools(account, state, false);
            state.allocations.pools.forget_emptied();
        });
    }
}
