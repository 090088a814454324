//! Moves the host's pageable memory to a card, as Heterogeneous Memory Management (HMM) does.
//!
//! A range migrates when it is prefetched, or when a `touch…` kernel uses it. It is identified by its start
//! address, and stays on the card until it migrates elsewhere.

use crate::base::error::{Error, Result, require};
use crate::state::driver::Driver;

impl Driver {
    /// Moves a range to a device, or back to the host if `device` is `None`.
    pub fn migrate(&mut self, address: u64, bytes: u64, device: Option<i32>) -> Result {
        // Memory that CUDA allocated, including managed memory, is charged to its card from the start.
        if self.allocation_at(address).is_ok() {
            return Ok(());
        }
        require(self.machine().settings().hmm, Error::InvalidValue)?;
        if let Some((device, bytes)) = self.migrated.remove(&address) {
            self.resize_migrated(device, bytes, 0)?;
        }
        let bytes = self.whole_pages(bytes)?;
        // A range that does not fit on the card stays on the host, and that is not an error.
        if self.resize_migrated(device, 0, bytes).is_ok() {
            self.migrated.insert(address, (device, bytes));
        }
        Ok(())
    }

    fn resize_migrated(&mut self, device: Option<i32>, from: u64, to: u64) -> Result {
        self.resize_on_device(device, from, to)?;
        // In a real driver the same component moves managed pages, so NVML lists both kinds or neither.
        match device {
            Some(device) if self.machine().settings().managed_unlisted => {
                self.adjust_listed_memory(device, from as i64 - to as i64)
            }
            _ => Ok(()),
        }
    }
}
