//! Unified addressing: prefetching managed or pageable memory, and asking which kind an address is.

use aliquot_simulator::abi::Out;

use crate::base::abi::Location;
use crate::base::error::{Error, require};
use crate::state::driver;

/// This device number means the host.
const CU_DEVICE_CPU: i32 = -1;
/// This is the only `CUpointer_attribute` that is supported.
const IS_MANAGED: u32 = 8;

exports! {
    fn cuMemPrefetchAsync @ 8000 | cuMemPrefetchAsync_ptsz @ 8000 (address: u64, bytes: u64, device: i32) {
        let mut driver = driver::lock()?;
        let device = if device == CU_DEVICE_CPU { None } else { driver.card(device).map(|_| Some(device))? };
        driver.migrate(address, bytes, device)
    }

    fn cuMemPrefetchAsync_v2 @ 12020 | cuMemPrefetchAsync_v2_ptsz @ 12020
        (address: u64, bytes: u64, to: Location) {
        let mut driver = driver::lock()?;
        let device = driver.device_at(to)?;
        driver.migrate(address, bytes, device)
    }

    fn cuPointerGetAttribute @ 4000 (value: Out<u32>, attribute: u32, address: u64) {
        let driver = driver::lock()?;
        driver.allocation_at(address)?;
        require(attribute == IS_MANAGED, Error::NotSupported)?;
        Ok(value.set(driver.contexts.values().any(|context| context.heap.is_managed(address)).into())?)
    }
}
