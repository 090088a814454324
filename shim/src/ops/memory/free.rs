//! Frees memory by address. The driver lets either free function release linear, pooled or imported memory on any
//! card, so both must look for the address in every account.

use std::sync::atomic::Ordering::Relaxed;

use super::{imports, pools};
use crate::base::driver::cuda::Stream;
use crate::base::outcome::Outcome;
use crate::base::shield::Shield;
use crate::ops::accounting::Reservation;
use crate::ops::startup::tenant;
use crate::state::memory::allocations::Allocation;
use crate::state::memory::graphs::{GraphKey, Node};
use crate::state::tenant::Tenant;

/// Runs a call that frees memory at once. For linear memory this is a hot path, and it makes no system call.
#[inline(always)]
pub fn free(address: u64, free: impl FnOnce() -> Outcome) -> Outcome {
    let tenant = tenant()?;
    for account in tenant.accounts() {
        if let Some((allocation, reservation)) = Reservation::for_freeing(account, address) {
            return free().inspect_err(|_| track_again(reservation, address, allocation));
        }
    }
    free_pooled_or_imported(tenant, address, free)
}

/// Runs a call that queues a free in a stream.
pub fn free_async(address: u64, stream: Stream, free: impl FnOnce() -> Outcome) -> Outcome {
    let tenant = tenant()?;
    if tenant.captures.includes(stream) {
        return free()
            .map(|()| tenant.handles.graphs.add(GraphKey::capture_on(stream), Node::Free { address }));
    }
    let free = || free().map(|()| pools::note_queued_free(tenant, stream));
    let linear = tenant.accounts().find_map(|account| Reservation::for_freeing(account, address));
    let Some((allocation, reservation)) = linear else {
        return free_pooled_or_imported(tenant, address, free);
    };
    if let Err(failure) = free() {
        track_again(reservation, address, allocation);
        return Err(failure);
    }
    // The driver keeps the memory until the stream reaches the free, so it counts as a pool's until the program waits.
    tenant.handles.has_used_pools.store(true, Relaxed);
    let size = reservation.size();
    // The free has happened, so it succeeds even if the pools turn out to be over the cap.
    let _ = reservation.commit_pools(|allocations| allocations.pools.add_queued_free(size));
    Ok(())
}

#[cold]
#[inline(never)]
fn free_pooled_or_imported(tenant: &Tenant, address: u64, free: impl FnOnce() -> Outcome) -> Outcome {
    let _shield = Shield::raise();
    pools::free(tenant, address, || imports::close(address, free))
}

/// Restores an allocation that the driver has refused to free.
#[cold]
fn track_again(reservation: Reservation, address: u64, allocation: Allocation) {
    // This cannot overdraw, because the allocation's bytes are still reserved.
    let _ = reservation.commit(|state| state.allocations.linear.add(address, allocation));
}
