//! Allocates from memory pools, and grows and trims them.
//!
//! A pool belongs to no context, and grows in fixed steps. It keeps freed memory until the program trims it, or
//! until the program waits for the card while the pool is above its release threshold.

use crate::base::error::{Error, Result, require};
use crate::base::handle::{Fence, Handle};
use crate::state::driver::Driver;
use crate::state::heap::{Heap, Kind};
use crate::state::pool::{Pool, Role};

/// A pool's size is always a multiple of this.
const STEP: u64 = 32 << 20;

impl Driver {
    /// Creates an empty pool on a device, or on the host if `device` is `None`.
    pub fn create_pool(&mut self, device: Option<i32>) -> Handle {
        let handle = self.new_handle();
        self.pools.by_handle.insert(handle, Pool { device, ..Pool::default() });
        handle
    }

    /// Destroys a pool that the program created. Its live allocations keep their memory until they are freed.
    pub fn destroy_pool(&mut self, handle: Handle) -> Result {
        let device = self.live_pool(handle)?.device;
        require(self.pool_with_role(device, Role::Default)? != handle, Error::InvalidValue)?;
        self.pools.by_role.retain(|_, other| *other != handle);
        self.pool(handle)?.is_destroyed = true;
        self.trim_pool(handle, 0)
    }

    /// Returns a pool that the program has not destroyed.
    pub fn live_pool(&mut self, handle: Handle) -> Result<&mut Pool> {
        self.pool(handle).ok().filter(|pool| !pool.is_destroyed).ok_or(Error::InvalidValue)
    }

    /// Returns the pool that has a role on a device, and creates it on first use.
    pub fn pool_with_role(&mut self, device: Option<i32>, role: Role) -> Result<Handle> {
        if let Some(device) = device {
            self.card(device)?;
        }
        match (self.pools.by_role.get(&(device, role)), role) {
            (Some(&pool), _) => Ok(pool),
            (None, Role::Current) => self.pool_with_role(device, Role::Default),
            (None, _) => {
                let pool = self.create_pool(device);
                if role == Role::Graphs {
                    self.pool(pool)?.release_threshold = u64::MAX;
                }
                self.pools.by_role.insert((device, role), pool);
                Ok(pool)
            }
        }
    }

    /// Reserves an address for an allocation from any pool. This takes no memory from a card.
    pub fn new_pool_address(&mut self, bytes: u64) -> Result<u64> {
        require(bytes > 0, Error::InvalidValue)?;
        let page = self.machine().settings().page();
        self.pools.addresses.get_or_insert_with(|| Heap::new(page)).allocate(Kind::Linear, bytes, |_| Ok(()))
    }

    /// Grows a pool until at least `bytes` of it are unused.
    pub fn grow_pool(&mut self, handle: Handle, bytes: u64) -> Result {
        let Pool { device, reserved, used, .. } = *self.pool(handle)?;
        let wanted = used.checked_add(bytes).and_then(|bytes| bytes.checked_next_multiple_of(STEP));
        let wanted = wanted.ok_or(Error::OutOfMemory)?.max(reserved);
        self.resize_on_device(device, reserved, wanted)?;
        self.pool(handle)?.reserved = wanted;
        Ok(())
    }

    /// Allocates `bytes` from a pool, at an address from [`Self::new_pool_address`].
    pub fn allocate_pooled(&mut self, pool: Handle, address: u64, bytes: u64) -> Result {
        self.grow_pool(pool, bytes)?;
        self.pool(pool)?.used += bytes;
        self.pools.allocations.insert(address, (pool, bytes));
        Ok(())
    }

    /// Returns an allocation to its pool: at once, or in stream order if a fence is given.
    pub fn free_pooled(&mut self, address: u64, after: Option<Fence>) -> Result {
        let (handle, bytes) = self.pools.allocations.remove(&address).ok_or(Error::InvalidValue)?;
        // A graph's allocation keeps its address, because every launch of the graph uses the same one.
        if !self.pools.is_for_graphs(handle)
            && let Some(addresses) = &mut self.pools.addresses
        {
            addresses.free(address);
        }
        let pool = self.pool(handle)?;
        pool.used -= bytes;
        pool.pending_frees.extend(after.map(|fence| (fence, bytes)));
        if pool.is_destroyed { self.trim_pool(handle, 0) } else { Ok(()) }
    }

    /// Completes the frees that the card has reached, and trims every pool to its release threshold.
    pub fn trim_pools_after_wait(&mut self) -> Result {
        for handle in Vec::from_iter(self.pools.by_handle.keys().copied()) {
            let mut pending = std::mem::take(&mut self.pool(handle)?.pending_frees);
            pending.retain(|&(fence, _)| self.time_left(fence) > 0);
            let pool = self.pool(handle)?;
            pool.pending_frees = pending;
            let keep = if pool.is_destroyed { 0 } else { pool.release_threshold };
            self.trim_pool(handle, keep)?;
        }
        Ok(())
    }

    /// Shrinks a pool to `keep` bytes, or as near as its live allocations and pending frees allow.
    pub fn trim_pool(&mut self, handle: Handle, keep: u64) -> Result {
        let pool = self.pool(handle)?;
        let needed = pool.pending_frees.iter().fold(pool.used, |sum, (_, bytes)| sum + bytes);
        let (device, from) = (pool.device, pool.reserved);
        let to = needed.max(keep).min(from).next_multiple_of(STEP);
        pool.reserved = to;
        self.resize_on_device(device, from, to)
    }
}
