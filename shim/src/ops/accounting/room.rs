//! Looks for room before a request is refused. The ledger can overstate what the tenant holds, and pools may have
//! idle memory to give back.

use aliquot_share::Bytes;
use aliquot_share::time::{MILLISECOND, Nanos};

use super::measure;
use crate::base::clock;
use crate::base::driver::cuda::ContextHandle;
use crate::base::status::Status;
use crate::state::memory::allocations::PoolId;
use crate::state::memory::{Account, QueuedFrees};
use crate::state::tenant::Tenant;

/// How long to wait for other calls in flight to end. Until they do, their memory may be counted twice.
pub(super) const IN_FLIGHT_TIMEOUT: Nanos = 10 * MILLISECOND;

/// Repeats `attempt` until it succeeds or [`IN_FLIGHT_TIMEOUT`] has passed.
pub(super) fn retry_briefly<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = clock::now() + IN_FLIGHT_TIMEOUT;
    loop {
        match attempt() {
            // The pause is random, so that two processes which compete for the same room do not keep colliding.
            None if clock::now() < deadline => clock::sleep(fastrand::u64(..IN_FLIGHT_TIMEOUT / 100)),
            outcome => return outcome,
        }
    }
}

/// Runs `attempt`, and runs it again after each step that may free some room, from the cheapest step to the slowest.
pub(super) fn try_making_room<T>(account: &Account, attempt: impl Fn() -> Option<T>) -> Option<T> {
    let after_recount = || {
        measure::recount_now(account);
        if account.held_by_others() > Bytes(0) {
            account.reap();
        }
        attempt()
    };
    let after_other_calls = || {
        let is_contended = account.state.lock().in_flight > 0 || account.held_by_others() > Bytes(0);
        is_contended.then(|| retry_briefly(&attempt).or_else(after_recount))?
    };
    let after_trim = |trim| (could_fit_without_pools(account) && trim_pools(account, trim)).then(&attempt)?;
    attempt()
        .or_else(after_recount)
        .or_else(after_other_calls)
        .or_else(|| after_trim(Trim::IdleMemory))
        .or_else(|| after_trim(Trim::AfterQueuedFrees))
}

/// Returns whether a trim could bring the tenant under its cap. After the cap has been lowered it may not, and a
/// trim would then only take from a graph the idle memory that it needs to keep running.
fn could_fit_without_pools(account: &Account) -> bool {
    let in_pools = account.read(|allocations| allocations.pools.total());
    account.held_by_tenant().0.saturating_sub(in_pools) <= account.cap_or_max().0
}

/// Says what a trim gives back.
#[derive(Clone, Copy, PartialEq)]
pub enum Trim {
    /// The trim gives back the memory that is idle now.
    IdleMemory,
    /// The trim first waits for queued frees, and so gives back their memory too.
    AfterQueuedFrees,
}

/// Returns the pools' idle memory to the card, as the driver does when a whole card runs short. Returns whether any
/// pool may have had some.
pub fn trim_pools(account: &Account, trim: Trim) -> bool {
    let pools = account.read(|allocations| Vec::from_iter(allocations.pools.with_idle_memory()));
    if pools.is_empty() {
        return false;
    }
    let are_frees_done = trim == Trim::AfterQueuedFrees && wait_for_queued_frees(account) == Some(true);
    let (captures, device) = (account.usage.captures, account.usage.device);
    let mut are_all_trimmed = true;
    for pool in pools {
        are_all_trimmed &= match pool {
            PoolId::Named(handle) => captures.relaxed(|| handle.trim()) == Some(Ok(())),
            PoolId::Graphs => captures.relaxed(|| device.trim_graph_memory()) == Some(Ok(())),
            PoolId::Unknown => true,
        };
    }
    account.change(|state| measure::refresh_pools(account, state, are_frees_done && are_all_trimmed));
    true
}

/// Waits for the current context's queued frees, and returns whether they finished. It returns `None` without
/// waiting if there is no current context or if a capture is open.
fn wait_for_queued_frees(account: &Account) -> Option<bool> {
    let tenant = Tenant::loaded()?;
    // A context that the shim has not seen is not adopted here, because adoption takes the card's `primary` lock,
    // which the caller may hold. Such a context has no fences anyway.
    let context = match ContextHandle::current() {
        Err(Status::CUDA_NOT_SUPPORTED) => Some(tenant.contexts.newest_on(account.usage.device)?),
        current => tenant.contexts.get(current.ok()??),
    };
    let no_fences = QueuedFrees::default();
    tenant
        .captures
        .unless_open(|| context.as_ref().map_or(&no_fences, |context| &context.queued_frees).wait())
}
