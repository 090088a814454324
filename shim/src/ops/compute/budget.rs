//! The hot path of a launch. Each thread has a [`LocalBudget`] of card time, which the limiter grants in advance. A
//! launch that the budget covers goes straight to the driver.
//!
//! The budget also caches the thread's current context and the kernels that it has seen loaded, because the CUDA
//! runtime asks about both at every launch.

use std::ffi::c_void;

use aliquot_share::limiter::{Grant, LocalBudget, Shape, Spent};

use crate::base::driver::cuda::{ContextHandle, Stream};
use crate::base::outcome::Outcome;
use crate::base::shield::Shield;
use crate::base::{clock, epoch, thread_slot};
use crate::state::card::Card;
use crate::state::tenant::Tenant;

/// Reports the last launches of a thread that is ending, and frees its budget.
unsafe extern "C" fn retire(budget: *mut c_void) {
    let _shield = Shield::raise();
    report_own();
    thread_slot::set::<LocalBudget>(std::ptr::null());
    // SAFETY: `prepare` made the pointer from a box, and nothing else points to it now.
    drop(unsafe { Box::from_raw(budget.cast::<LocalBudget>()) });
}

/// Runs `action` on this thread's budget, or returns `None` if the thread has none.
#[inline(always)]
fn with_budget<T>(action: impl FnOnce(&LocalBudget) -> T) -> Option<T> {
    // SAFETY: the pointer is null or points to this thread's budget, and `retire` clears it before freeing that.
    unsafe { thread_slot::get::<LocalBudget>().as_ref() }.map(action)
}

/// Gives this thread an empty budget if it has none, and updates the budget's context.
fn prepare() {
    // If there is no memory for a budget, the thread's launches all take the slow path.
    if with_budget(|_| ()).is_none()
        && let Some(mut budget) = LocalBudget::try_boxed()
        && thread_slot::at_thread_end(retire, (&raw mut *budget).cast())
    {
        thread_slot::set::<LocalBudget>(Box::into_raw(budget));
    }
    note_context();
}

/// Subtracts a launch from this thread's budget, and returns `false` if the budget does not cover it.
#[inline(always)]
pub fn try_spend(shape: Shape, stream: Stream) -> bool {
    with_budget(|budget| budget.spend(shape, stream.0 as u64, epoch::recalls_relaxed())) == Some(true)
}

/// Tells the budget which context is current. Call it whenever that may have changed.
pub fn note_context() {
    with_budget(|budget| {
        let current = ContextHandle::current().unwrap_or_default().unwrap_or_default();
        budget.set_scope(current.0 as u64, epoch::current());
    });
}

/// Returns whether making `context` current would leave this thread's budget as it is.
#[inline(always)]
pub fn is_current(context: ContextHandle) -> bool {
    with_budget(|budget| budget.context() == context.0 as u64) != Some(false)
}

/// Returns whether this thread has already seen the code behind a handle loaded in its context.
#[inline(always)]
pub fn is_loaded(handle: usize) -> bool {
    with_budget(|budget| budget.knows(handle as u64, epoch::current())) == Some(true)
}

/// Runs a call that loads the code behind a handle. If it succeeds, [`is_loaded`] returns `true` from then on.
pub fn remember_loaded(handle: usize, load: impl FnOnce() -> Outcome) -> Outcome {
    prepare();
    load()?;
    with_budget(|budget| budget.remember(handle as u64));
    Ok(())
}

/// Ends this thread's budget, and returns what it spent on `card`. If the budget was for another card, the spending is
/// reported to that card's limiter instead.
pub(super) fn take_spent(card: &Card) -> Spent {
    let (card_index, spent) = with_budget(LocalBudget::take_spent).unwrap_or_default();
    if card_index == card.id.index() {
        return spent;
    }
    report(card_index, spent);
    Spent::default()
}

/// Ends this thread's budget, and reports what it spent.
pub(super) fn report_own() {
    if let Some((card_index, spent)) = with_budget(LocalBudget::take_spent) {
        report(card_index, spent);
    }
}

fn report(card_index: usize, spent: Spent) {
    let card =
        Tenant::loaded().and_then(|tenant| tenant.cards.in_use().find(|card| card.id.index() == card_index));
    if let Some(card_limiter) = card.and_then(|card| card.limiter.get()) {
        card_limiter.limiter.report(clock::now(), spent);
    }
}

/// Holds what a thread may launch without asking again.
#[derive(Clone, Copy)]
pub struct NewBudget {
    pub grant: Grant,
    /// The count of recalls from before the grant was decided. Any later recall ends the budget.
    pub recalls: u64,
}

impl NewBudget {
    /// Returns a budget that covers every launch until the next recall.
    pub fn unlimited() -> Self {
        Self { grant: Grant::UNLIMITED, recalls: epoch::recalls() }
    }
}

/// Describes a launch that has taken the slow path, and that may renew its thread's budget.
pub struct Renewal {
    shape: Shape,
    stream: u64,
    epoch: u64,
}

impl Renewal {
    pub fn begin(shape: Shape, stream: Stream) -> Self {
        let epoch = epoch::current();
        prepare();
        Self { shape, stream: stream.0 as u64, epoch }
    }

    /// Returns the variant of the launch's kernel. See [`LocalBudget::variant`].
    pub fn variant(&self) -> u64 {
        with_budget(|budget| budget.variant(self.shape)).unwrap_or_default()
    }

    /// Gives the thread its new budget, on the card that has `card_index` in the ledger.
    pub fn finish(&self, card_index: usize, NewBudget { grant, recalls }: NewBudget) {
        // If the caches were invalidated while the launch waited, its handles may now name something else.
        let grant = if epoch::current() == self.epoch { grant } else { Grant::default() };
        with_budget(|budget| {
            budget.grant(clock::now(), (self.shape, self.stream), card_index, grant, recalls)
        });
    }
}
