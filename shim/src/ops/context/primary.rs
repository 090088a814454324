//! Follows each card's primary context, and the green contexts that are parts of it.
//!
//! The driver creates the primary context at its first retain, and destroys it at the last release or at a reset.
//! Each green context holds a reference to it.

use super::{admit, lifecycle, lookup};
use crate::base::driver::cuda::{ContextHandle, Device, GreenContext};
use crate::base::outcome::{Outcome, Stop};
use crate::ops::accounting::measure;
use crate::ops::card;
use crate::ops::startup::tenant;
use crate::state::card::{Card, Primary};
use crate::state::context::Context;
use crate::state::context_id::ContextId;
use crate::state::tenant::Tenant;

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Release,
    Reset,
}

/// Runs a call that takes a reference to the primary context, and so may create it.
pub fn retain(device: Device, retain: impl FnOnce() -> Outcome<ContextHandle>) -> Outcome {
    let tenant = tenant()?;
    let card = card::of_device(tenant, device)?;
    add_reference(tenant, card, &mut card.primary.lock(), retain).map(drop)
}

/// Runs a call that drops a reference to the primary context, and so may destroy it.
pub fn release(device: Device, release: impl FnOnce() -> Outcome) -> Outcome {
    let tenant = tenant()?;
    let card = card::of_device(tenant, device)?;
    end(tenant, card, &mut card.primary.lock(), Ending::Release, release)
}

/// Runs a call that destroys the primary context, however many references it has.
pub fn reset(device: Device, reset: impl FnOnce() -> Outcome) -> Outcome {
    let tenant = tenant()?;
    let card = card::of_device(tenant, device)?;
    end(tenant, card, &mut card.primary.lock(), Ending::Reset, reset)
}

/// Runs a call that creates a green context.
pub fn create_green(device: Device, create: impl FnOnce() -> Outcome<GreenContext>) -> Outcome {
    let tenant = tenant()?;
    let card = card::of_device(tenant, device)?;
    let mut primary = card.primary.lock();
    // The call may create the primary context as well. The shim retains that first, to measure the two separately.
    let id =
        add_reference(tenant, card, &mut primary, || device.retain_primary_context().map_err(Stop::Fail))?;
    let outcome = admit::green_context(&card.account, id, create).map(|green| {
        primary.green_contexts.push(green);
        primary.references += 1;
    });
    end(tenant, card, &mut primary, Ending::Release, || {
        device.release_primary_context().map_err(Stop::Fail)
    })?;
    outcome
}

/// Runs a call that destroys a green context, which also drops its reference to the primary context.
pub fn destroy_green(green: GreenContext, destroy: impl FnOnce() -> Outcome) -> Outcome {
    let tenant = tenant()?;
    let has_green = |card: &&Card| card.primary.lock().green_contexts.contains(&green);
    let card = tenant.cards.in_use().find(has_green).ok_or(Stop::Bypass)?;
    let mut primary = card.primary.lock();
    let id = primary.active;

    // The shim cannot tell which context handle belongs to this green context, so it forgets them all. Those that
    // still exist are adopted again on their next use.
    let is_green = |context: &Context| context.is_adopted && Some(context.id) == id;
    tenant
        .contexts
        .all()
        .iter()
        .filter(|context| is_green(context))
        .for_each(|context| context.timer.close());
    tenant.contexts.remove_where(&tenant.cards, is_green);

    end(tenant, card, &mut primary, Ending::Release, || {
        measure::release(&card.account, id, destroy, |_| ())
    })?;
    primary.green_contexts.retain(|&other| other != green);
    Ok(())
}

fn add_reference(
    tenant: &Tenant,
    card: &'static Card,
    primary: &mut Primary,
    retain: impl FnOnce() -> Outcome<ContextHandle>,
) -> Outcome<ContextId> {
    let id = match primary.active {
        Some(id) => retain().map(|_| id)?,
        // A call with no hook has created the primary context, so its memory is on the card already.
        None if card.device.has_primary_context() == Ok(true) => {
            lookup::adopt_as(tenant, card, retain()?, tenant.contexts.new_id()).id
        }
        None => {
            let id = tenant.contexts.new_id();
            let handle =
                admit::context(&card.account, id, retain, |_| card.device.release_primary_context())?;
            lookup::register(tenant, handle, Context::new(id, card, handle, false)).id
        }
    };
    primary.references += 1;
    primary.active = Some(id);
    Ok(id)
}

fn end(
    tenant: &'static Tenant,
    card: &Card,
    primary: &mut Primary,
    ending: Ending,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    // If a call with no hook created the primary context, the shim knows it only as an adopted context.
    let adopted = || {
        let mut contexts = tenant.contexts.all().into_iter();
        contexts.find(|context| context.is_adopted && context.card.id == card.id).map(|context| context.id)
    };
    let id = primary.active.or_else(adopted);
    let call = || {
        call()?;
        if ending == Ending::Reset {
            return Ok(true);
        }
        primary.references = primary.references.saturating_sub(1);
        Ok(!card.device.has_primary_context().unwrap_or(primary.references > 0))
    };
    let is_destroyed = match id {
        Some(id) => lifecycle::remove_if_destroyed(tenant, card, id, call)?,
        None => call()?,
    };
    if is_destroyed {
        primary.active = None;
    }
    Ok(())
}
