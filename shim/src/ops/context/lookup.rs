//! Finds the context that a call is made in.
//!
//! The driver can create a context through a call that has no hook. Such a context is *adopted* on its first use: it
//! is added to the table, and a recount finds its memory.

use std::cell::Cell;
use std::sync::Arc;

use crate::base::driver::cuda::{ContextHandle, Device, Stream};
use crate::base::epoch;
use crate::base::outcome::{Outcome, Stop, unenforceable};
use crate::base::shield::Shield;
use crate::base::status::Status;
use crate::ops::accounting::{identify, measure};
use crate::ops::card;
use crate::state::card::Card;
use crate::state::context::Context;
use crate::state::context_id::ContextId;
use crate::state::memory::Account;
use crate::state::tenant::Tenant;

/// Holds the account that is charged for an allocation, and the context that owns the allocation.
type Owner = (&'static Account, ContextId);
/// Holds a context's handle, and the epoch in which the handle was looked up.
type CacheKey = (ContextHandle, u64);

thread_local! {
    static LAST_OWNER: Cell<Option<(CacheKey, Owner)>> = const { Cell::new(None) };
}

/// Returns the account and the ID of the calling thread's context. This is the hot path, and it takes no lock.
#[inline(always)]
pub fn current_account(tenant: &'static Tenant) -> Outcome<Owner> {
    // With one card and one context, the driver need not be asked.
    if let Some(id) = tenant.contexts.sole()
        && let Some(card) = tenant.cards.first()
    {
        return Ok((&card.account, id));
    }
    let key = (ContextHandle::current().unwrap_or_default().unwrap_or_default(), epoch::current());
    match LAST_OWNER.get() {
        Some((cached, owner)) if cached == key => Ok(owner),
        _ => find_and_cache_owner(tenant, key),
    }
}

#[cold]
fn find_and_cache_owner(tenant: &'static Tenant, key: CacheKey) -> Outcome<Owner> {
    let _shield = Shield::raise();
    let owner = current(tenant).map(|context| (&context.card.account, context.id))?;
    LAST_OWNER.set((key.0 != ContextHandle::default()).then_some((key, owner)));
    Ok(owner)
}

/// Returns the ID of the calling thread's context, for calls that also work without a context.
pub fn current_id(tenant: &'static Tenant) -> Option<ContextId> {
    current_account(tenant).ok().map(|(_, id)| id)
}

/// Returns the calling thread's context. If it has none, the call is passed to the driver, which reports the error.
pub fn current(tenant: &'static Tenant) -> Outcome<Arc<Context>> {
    match ContextHandle::current() {
        Ok(Some(handle)) => find_or_adopt(tenant, handle),
        Err(Status::CUDA_NOT_SUPPORTED) => {
            tenant.contexts.newest_on(current_card(tenant)?.device).ok_or(Stop::Bypass)
        }
        Ok(None) | Err(_) => Err(Stop::Bypass),
    }
}

/// Returns the context in which a stream's work runs, which need not be the current one.
pub fn of_stream(tenant: &'static Tenant, stream: Stream) -> Outcome<Arc<Context>> {
    stream.own_context().map_or_else(|| current(tenant), |handle| find_or_adopt(tenant, handle))
}

fn find_or_adopt(tenant: &'static Tenant, handle: ContextHandle) -> Outcome<Arc<Context>> {
    tenant.contexts.get(handle).map_or_else(|| adopt(tenant, handle), Ok)
}

fn current_card(tenant: &'static Tenant) -> Outcome<&'static Card> {
    match Device::of_current_context() {
        Ok(device) => card::of_device(tenant, device),
        Err(Status::CUDA_NOT_SUPPORTED) => match tenant.cards.in_use().collect::<Vec<_>>()[..] {
            [] => Err(Stop::Bypass),
            [only] => Ok(only),
            _ => Err(unenforceable("the driver cannot say which card is in use")),
        },
        Err(_) => Err(Stop::Bypass),
    }
}

#[cold]
fn adopt(tenant: &'static Tenant, handle: ContextHandle) -> Outcome<Arc<Context>> {
    let card = handle.while_current(|| current_card(tenant)).map_err(|_| Stop::Bypass)??;
    let primary = card.primary.lock();
    // If the card has green contexts, the unknown handle is taken to be one. It shares the primary context's memory.
    let primary_id = primary.active.filter(|_| !primary.green_contexts.is_empty());
    Ok(adopt_as(tenant, card, handle, primary_id.unwrap_or_else(|| tenant.contexts.new_id())))
}

/// Adopts a context under the given ID, unless it is known already. The caller must hold the card's `primary` lock.
pub(super) fn adopt_as(
    tenant: &Tenant,
    card: &'static Card,
    handle: ContextHandle,
    id: ContextId,
) -> Arc<Context> {
    tenant.contexts.get(handle).unwrap_or_else(|| {
        tenant.captures.unless_open(|| identify::find_driver_pid(&card.account, handle, &[]));
        measure::recount_now(&card.account);
        register(tenant, handle, Context::new(id, card, handle, true))
    })
}

/// Adds a context to the table.
pub(super) fn register(tenant: &Tenant, handle: ContextHandle, context: Context) -> Arc<Context> {
    let context = Arc::new(context);
    // If the driver has reused a handle, the context that had it was destroyed by a call with no hook.
    if let Some(destroyed) = tenant.contexts.insert(&tenant.cards, handle, Arc::clone(&context)) {
        let _ = measure::release_context(&destroyed.card.account, destroyed.id, || Ok(true));
    }
    context
}
