//! Virtual memory management: creating blocks of physical memory, reserving addresses and mapping one to the other.
//!
//! A reserved address is only a number, so nothing can be copied to or from it.

use aliquot_simulator::abi::{In, Out};

use crate::base::abi::Properties;
use crate::base::error::{Error, Result, require};
use crate::base::handle::Handle;
use crate::state::driver::{self, Driver};

/// Reserved addresses start here, above every address of the host.
const FIRST_ADDRESS: u64 = 1 << 56;
/// A reservation must be smaller than this.
const MAX_RESERVATION: u64 = 1 << 48;

fn require_whole_pages(driver: &Driver, bytes: u64) -> Result {
    require(bytes > 0 && driver.whole_pages(bytes) == Ok(bytes), Error::InvalidValue)
}

exports! {
    fn cuMemGetAllocationGranularity @ 10020 (bytes: Out<u64>) {
        Ok(bytes.set(driver::lock()?.whole_pages(1)?)?)
    }

    fn cuMemCreate @ 10020 (handle: Out<Handle>, bytes: u64, properties: In<Properties>) {
        let mut driver = driver::lock()?;
        handle.require()?;
        require_whole_pages(&driver, bytes)?;
        let device = driver.device_at(properties.get()?.location)?;
        Ok(handle.set(driver.create_block(device, bytes)?)?)
    }

    fn cuMemRelease @ 10020 (handle: Handle) { driver::lock()?.release_block(handle) }

    fn cuMemAddressReserve @ 10020 (address: Out<u64>, bytes: u64) {
        let mut driver = driver::lock()?;
        require_whole_pages(&driver, bytes)?;
        require(bytes < MAX_RESERVATION, Error::OutOfMemory)?;
        address.set(FIRST_ADDRESS + driver.virtual_memory.addresses_reserved)?;
        driver.virtual_memory.addresses_reserved += bytes;
        Ok(())
    }

    fn cuMemAddressFree @ 10020 | cuMemSetAccess @ 10020 (address: u64) {
        require(address >= FIRST_ADDRESS, Error::InvalidValue)
    }

    fn cuMemMap @ 10020 (address: u64, bytes: u64, _offset: u64, handle: Handle) {
        let mut driver = driver::lock()?;
        let is_free = address >= FIRST_ADDRESS && !driver.virtual_memory.mappings.contains_key(&address);
        require(is_free && driver.block(handle)?.bytes == bytes, Error::InvalidValue)?;
        driver.block(handle)?.references += 1;
        driver.virtual_memory.mappings.insert(address, (bytes, handle));
        Ok(())
    }

    // One call may cover several whole mappings.
    fn cuMemUnmap @ 10020 (address: u64, bytes: u64) {
        let mut driver = driver::lock()?;
        let range = address..address.saturating_add(bytes);
        let mappings = &mut driver.virtual_memory.mappings;
        let mapped: u64 = mappings.range(range.clone()).map(|(_, (bytes, _))| bytes).sum();
        require(mapped == bytes && mappings.contains_key(&address), Error::InvalidValue)?;
        let removed = Vec::from_iter(mappings.extract_if(range, |_, _| true));
        removed.into_iter().try_for_each(|(_, (_, handle))| driver.release_block(handle))
    }

    fn cuMemRetainAllocationHandle @ 11000 (retained: Out<Handle>, address: u64) {
        let mut driver = driver::lock()?;
        let nearest = driver.virtual_memory.mappings.range(..=address).next_back();
        let (&start, &(bytes, handle)) = nearest.ok_or(Error::InvalidValue)?;
        require(address - start < bytes, Error::InvalidValue)?;
        retained.set(handle)?;
        driver.block(handle)?.references += 1;
        Ok(())
    }
}
