//! The stream-ordered allocator: `cuMemAllocAsync`, `cuMemFreeAsync` and their pools.

use aliquot_simulator::abi::{In, Out};

use crate::base::abi::{Location, Properties};
use crate::base::error::{Error, Result, require};
use crate::base::handle::Handle;
use crate::state::driver;
use crate::state::graph::Node;
use crate::state::pool::Role;

// These are values of `CUmemPool_attribute`.
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED: u32 = 5;
const USED: u32 = 7;

/// Allocates from `pool`, or else from the current pool of the stream's device. A capture gets a node instead.
fn allocate(pointer: Out<u64>, bytes: u64, pool: Option<Handle>, stream: Handle) -> Result {
    let mut driver = driver::lock()?;
    let stream = driver.resolve_stream(stream)?;
    pointer.require()?;
    let stream_device = driver.contexts[&driver.streams[&stream].context].device;
    let pool = pool.map_or_else(|| driver.pool_with_role(Some(stream_device), Role::Current), Ok)?;
    let device = driver.live_pool(pool)?.device;
    let address = driver.new_pool_address(bytes)?;
    if !driver.capture_node(stream, Node::Allocate { device, address, bytes })? {
        driver.check_legacy_stream_use(stream)?;
        driver.allocate_pooled(pool, address, bytes)?;
    }
    Ok(pointer.set(address)?)
}

exports! {
    fn cuMemAllocAsync @ 11020 | cuMemAllocAsync_ptsz @ 11020
        (pointer: Out<u64>, bytes: u64, stream: Handle) {
        allocate(pointer, bytes, None, stream)
    }

    fn cuMemAllocFromPoolAsync @ 11020 | cuMemAllocFromPoolAsync_ptsz @ 11020
        (pointer: Out<u64>, bytes: u64, pool: Handle, stream: Handle) {
        allocate(pointer, bytes, Some(pool), stream)
    }

    fn cuMemFreeAsync @ 11020 | cuMemFreeAsync_ptsz @ 11020 (address: u64, stream: Handle) {
        let mut driver = driver::lock()?;
        let stream = driver.resolve_stream(stream)?;
        if driver.capture_node(stream, Node::Free { address })? {
            return Ok(());
        }
        let after = driver.end_of_stream(stream)?;
        driver.free_pooled(address, Some(after)).or_else(|_| driver.free(address))
    }

    fn cuMemPoolCreate @ 11020 (pool: Out<Handle>, properties: In<Properties>) {
        let mut driver = driver::lock()?;
        let device = driver.device_at(properties.get()?.location)?;
        Ok(pool.set(driver.create_pool(device))?)
    }

    fn cuMemPoolDestroy @ 11020 (pool: Handle) {
        driver::lock()?.destroy_pool(pool)
    }

    fn cuMemPoolTrimTo @ 11020 (pool: Handle, keep: u64) {
        let mut driver = driver::lock()?;
        driver.check_unsafe_call()?;
        driver.live_pool(pool)?;
        driver.trim_pool(pool, keep)
    }

    fn cuMemPoolGetAttribute @ 11020 (pool: Handle, attribute: u32, value: Out<u64>) {
        let mut driver = driver::lock()?;
        driver.check_unsafe_call()?;
        let pool = driver.live_pool(pool)?;
        Ok(value.set(match attribute {
            RELEASE_THRESHOLD => pool.release_threshold,
            RESERVED => pool.reserved,
            USED => pool.used,
            _ => return Err(Error::InvalidValue),
        })?)
    }

    fn cuMemPoolSetAttribute @ 11020 (pool: Handle, attribute: u32, value: In<u64>) {
        require(attribute == RELEASE_THRESHOLD, Error::InvalidValue)?;
        driver::lock()?.live_pool(pool)?.release_threshold = value.get()?;
        Ok(())
    }

    fn cuDeviceGetDefaultMemPool @ 11020 (pool: Out<Handle>, device: i32) {
        Ok(pool.set(driver::lock()?.pool_with_role(Some(device), Role::Default)?)?)
    }

    fn cuDeviceGetMemPool @ 11020 (pool: Out<Handle>, device: i32) {
        Ok(pool.set(driver::lock()?.pool_with_role(Some(device), Role::Current)?)?)
    }

    fn cuMemGetDefaultMemPool @ 13000 (pool: Out<Handle>, location: In<Location>) {
        let mut driver = driver::lock()?;
        let device = driver.device_at(location.get()?)?;
        Ok(pool.set(driver.pool_with_role(device, Role::Default)?)?)
    }

    fn cuDeviceSetMemPool @ 11020 (device: i32, pool: Handle) {
        let mut driver = driver::lock()?;
        require(driver.live_pool(pool)?.device == Some(device), Error::InvalidValue)?;
        driver.pools.by_role.insert((Some(device), Role::Current), pool);
        Ok(())
    }
}
