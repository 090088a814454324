//! Allocates, finds and frees the memory that belongs to a context: linear and managed memory, and arrays.

use crate::base::error::{Error, Result, require};
use crate::base::fault;
use crate::base::handle::Handle;
use crate::state::driver::Driver;
use crate::state::heap::Kind;

impl Driver {
    /// Allocates `bytes` in a context, and returns the address.
    pub fn allocate(&mut self, context: Handle, bytes: u64, kind: Kind) -> Result<u64> {
        self.check_unsafe_call()?;
        let machine = self.machine();
        let owner = self.context(context)?.parent.unwrap_or(context);
        let owner = self.context(owner)?;
        let address = owner.heap.allocate(kind, bytes, |pages| {
            fault::fail_if_asked()?;
            Ok(machine.session().take_memory(owner.id, pages)?)
        })?;
        if kind == Kind::Managed && machine.settings().managed_unlisted {
            owner.heap.unlisted.insert(address, bytes);
            machine.session().adjust_listed_memory(owner.id, -(bytes as i64));
        }
        Ok(address)
    }

    /// Frees an allocation that [`Self::allocate`] made in any context.
    pub fn free(&mut self, address: u64) -> Result {
        let freed = self.contexts.values_mut().find_map(|context| {
            let unlisted = context.heap.unlisted.remove(&address).unwrap_or(0);
            Some((context.id, context.heap.free(address)?, unlisted))
        });
        let (context, pages, unlisted) = freed.ok_or(Error::InvalidValue)?;
        let mut session = self.machine().session();
        session.return_memory(context, pages);
        session.adjust_listed_memory(context, unlisted as i64);
        Ok(())
    }

    /// Returns the start and size of the allocation, in a context or a pool, that contains `address`.
    pub fn allocation_at(&self, address: u64) -> Result<(u64, u64)> {
        let mut heaps = self.contexts.values().map(|context| &context.heap).chain(&self.pools.addresses);
        heaps.find_map(|heap| heap.find(address)).ok_or(Error::InvalidValue)
    }

    /// Returns a host pointer to `bytes` of device memory, after checking that they lie in one allocation.
    pub fn device_bytes(&self, address: u64, bytes: usize) -> Result<*mut u8> {
        let (start, size) = self.allocation_at(address)?;
        require(bytes as u64 <= start + size - address, Error::InvalidValue)?;
        Ok(std::ptr::with_exposed_provenance_mut(address as usize))
    }
}
