//! Creates and destroys ordinary contexts, and keeps the table of contexts in step. Primary and green contexts are
//! reference counted, and `primary` handles them with the same steps.

use super::{admit, lookup};
use crate::base::driver::cuda::{ContextHandle, Device};
use crate::base::outcome::{Outcome, Stop};
use crate::ops::accounting::measure;
use crate::ops::startup::tenant;
use crate::ops::{card, compute};
use crate::state::card::Card;
use crate::state::compute::Timer;
use crate::state::context::Context;
use crate::state::context_id::ContextId;
use crate::state::tenant::Tenant;

/// Runs a call that creates a context, if the context fits under the cap.
pub fn create(device: Device, create: impl FnOnce() -> Outcome<ContextHandle>) -> Outcome {
    let tenant = tenant()?;
    let card = card::of_device(tenant, device)?;
    let _one_at_a_time = card.primary.lock();
    let id = tenant.contexts.new_id();
    let handle = admit::context(&card.account, id, create, ContextHandle::destroy)?;
    lookup::register(tenant, handle, Context::new(id, card, handle, false));
    Ok(())
}

/// Runs a call that may destroy a context. The call returns whether it did, since a detach may not.
pub fn destroy(handle: ContextHandle, destroy: impl FnOnce() -> Outcome<bool>) -> Outcome {
    let tenant = tenant()?;
    let context = tenant.contexts.get(handle).ok_or(Stop::Bypass)?;
    let _one_at_a_time = context.card.primary.lock();
    remove_if_destroyed(tenant, context.card, context.id, destroy).map(drop)
}

/// Runs a call that may destroy the context `id`. If the call returns `true`, everything that the shim keeps for the
/// context is removed. The caller must hold the card's `primary` lock.
pub(super) fn remove_if_destroyed(
    tenant: &'static Tenant,
    card: &Card,
    id: ContextId,
    destroy: impl FnOnce() -> Outcome<bool>,
) -> Outcome<bool> {
    // A primary context and its green contexts have one ID, and are destroyed together.
    let mut contexts = tenant.contexts.all();
    contexts.retain(|context| context.id == id);
    contexts.iter().for_each(|context| compute::flush(tenant, context));
    Timer::close_if(contexts.iter().map(|context| &context.timer), || {
        let is_destroyed = measure::release_context(&card.account, id, destroy)?;
        if is_destroyed {
            tenant.contexts.remove_where(&tenant.cards, |context| context.id == id);
            tenant.captures.close_all_of(id);
        }
        Ok(is_destroyed)
    })
}
