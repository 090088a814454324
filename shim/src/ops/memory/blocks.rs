//! Blocks, which are the physical memory of CUDA's virtual memory API (`cuMemCreate`).
//!
//! A block is charged from its creation until it is both released and unmapped. These operations keep the references
//! in `state::memory::blocks` in step with the driver's, and dropping the last reference ends the charge.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use aliquot_share::Bytes;

use super::imports::{self, Lifetime};
use super::placement::account_for;
use crate::base::driver::cuda::Placement;
use crate::base::outcome::{Outcome, Stop};
use crate::ops::accounting::measure::Measurement;
use crate::ops::accounting::reserve;
use crate::ops::startup::tenant;
use crate::state::memory::allocations::Item;
use crate::state::memory::blocks::{Block, Mapping, Origin};

/// Runs a call that creates a block, if it fits under the cap. The driver accepts only sizes that need no rounding.
pub fn create(placement: Placement, size: Bytes, create: impl FnOnce() -> Outcome<u64>) -> Outcome {
    let tenant = tenant()?;
    let account = account_for(tenant, placement)?;
    let reservation = reserve::exactly(account, "a block", size)?;
    let handle = create()?;

    let mut blocks = tenant.handles.blocks.lock();
    let number = blocks.new_number();
    // This cannot overdraw, because the block is exactly as large as the reservation.
    let _ = reservation.commit(|state| state.allocations.set(Item::Block(number), size, None));
    blocks
        .add_reference(handle, new_block(Origin::Own { account, number, is_shared: AtomicBool::new(false) }));
    Ok(())
}

/// Runs a call that imports another process's block.
pub fn import(import: impl FnOnce() -> Outcome<u64>) -> Outcome {
    let tenant = tenant()?;
    let handle = imports::open(Lifetime::Process, import)?;
    tenant.handles.blocks.lock().add_reference(handle, new_block(Origin::Imported { handle }));
    Ok(())
}

fn new_block(origin: Origin) -> Arc<Block> {
    Arc::new(Block { origin, on_drop: stop_charging })
}

fn stop_charging(origin: &Origin) {
    match *origin {
        Origin::Own { account, number, ref is_shared } => account.change(|state| {
            state.allocations.remove(Item::Block(number));
            // Something that the shim does not follow may keep a shared block alive, so the driver is asked.
            if is_shared.load(Relaxed) {
                Measurement::AFTER_RELEASE.finish(account, state);
            }
        }),
        Origin::Imported { handle } => drop(imports::close(handle, || Ok(()))),
    }
}

/// Runs a call that maps a block at an address.
pub fn map(address: u64, size: u64, handle: u64, map: impl FnOnce() -> Outcome) -> Outcome {
    let tenant = tenant()?;
    let block = tenant.handles.blocks.lock().with_handle(handle).ok_or(Stop::Bypass)?;
    match block.origin {
        Origin::Own { .. } => map()?,
        // NVML may begin to report an imported block only when it is mapped.
        Origin::Imported { .. } => {
            imports::run_measured(tenant, Lifetime::Process, || map().map(|()| handle))?;
        }
    }
    tenant.handles.blocks.lock().mappings.insert(address, Mapping { size, block });
    Ok(())
}

/// Runs a call that unmaps a range, which may hold several mappings.
pub fn unmap(address: u64, size: u64, unmap: impl FnOnce() -> Outcome) -> Outcome {
    let tenant = tenant()?;
    let (blocks, range) = (&tenant.handles.blocks, address..address.saturating_add(size));
    // The mappings leave the table first, because another thread may map the range as soon as the driver frees it.
    let mut removed = Vec::from_iter(blocks.lock().mappings.extract_if(range, |_, _| true));
    let outcome = tenant.releases.run(unmap, |()| removed.clear());
    // If the call failed, the mappings go back.
    blocks.lock().mappings.extend(removed);
    outcome
}

/// Runs a call that releases one reference to a block.
pub fn release(handle: u64, release: impl FnOnce() -> Outcome) -> Outcome {
    let tenant = tenant()?;
    let mut removed = tenant.handles.blocks.lock().take_reference(handle);
    let outcome = tenant.releases.run(release, |()| removed = None);
    // If the call failed, the reference goes back.
    if let Some(block) = removed {
        tenant.handles.blocks.lock().add_reference(handle, block);
    }
    outcome
}

/// Runs a call that takes a new reference to the block that is mapped at `address`.
pub fn retain(address: u64, retain: impl FnOnce() -> Outcome<u64>) -> Outcome {
    let blocks = &tenant()?.handles.blocks;
    let block = blocks.lock().mapped_at(address).ok_or(Stop::Bypass)?;
    let handle = retain()?;
    blocks.lock().add_reference(handle, block);
    Ok(())
}

/// Runs a call that exports blocks, or binds them to a sparse array or a multicast object.
pub fn share(handles: impl IntoIterator<Item = u64>, share: impl FnOnce() -> Outcome) -> Outcome {
    let blocks = &tenant()?.handles.blocks;
    for handle in handles {
        let block = blocks.lock().with_handle(handle);
        mark_shared(block);
    }
    share()
}

/// Does the same as [`share`] for the block that is mapped at `address`.
pub fn share_at(address: u64, share: impl FnOnce() -> Outcome) -> Outcome {
    let block = tenant()?.handles.blocks.lock().mapped_at(address);
    mark_shared(block);
    share()
}

fn mark_shared(block: Option<Arc<Block>>) {
    if let Some(Block { origin: Origin::Own { is_shared, .. }, .. }) = block.as_deref() {
        is_shared.store(true, Relaxed);
    }
}
