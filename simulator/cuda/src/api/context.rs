//! Ordinary and primary contexts, and each thread's current context.

use aliquot_simulator::abi::Out;

use crate::base::error::{Error, Result, require};
use crate::base::handle::{Fence, Handle};
use crate::base::thread::{pop_context, push_context, top_context};
use crate::ops::wait;
use crate::state::driver::{self, Driver};

fn create(context: Out<Handle>, device: i32) -> Result {
    let mut driver = driver::lock()?;
    context.require()?;
    Ok(context.set(driver.create_context(device)?)?)
}

/// Checks that a context can be made current. An inactive primary context can.
fn require_known(handle: Handle) -> Result {
    let driver = driver::lock()?;
    require(driver.contexts.contains_key(&handle) || driver.is_primary(handle), Error::InvalidContext)
}

/// Replaces a null handle with the current context.
fn or_current(driver: &Driver, context: Handle) -> Result<Handle> {
    if context == 0 { driver.current_context() } else { Ok(context) }
}

fn device_of(context: Handle) -> Result<i32> {
    let mut driver = driver::lock()?;
    let context = or_current(&driver, context)?;
    Ok(driver.context(context)?.device)
}

fn synchronize(context: Handle) -> Result {
    let mut driver = driver::lock()?;
    let context = or_current(&driver, context)?;
    driver.check_context_wait(context)?;
    let end = Fence { context, reading: driver.context(context)?.queue.end };
    drop(driver);
    wait::synchronize(end)
}

exports! {
    fn cuCtxCreate @ 2000 | cuCtxCreate_v2 @ 3020 | cuGLCtxCreate @ 2000 | cuGLCtxCreate_v2 @ 3020
        (context: Out<Handle>, _flags: u32, device: i32) {
        create(context, device)
    }

    fn cuCtxCreate_v3 @ 11040
        (context: Out<Handle>, _affinity: usize, _count: i32, _flags: u32, device: i32) {
        create(context, device)
    }

    fn cuCtxCreate_v4 @ 12050 (context: Out<Handle>, _parameters: usize, _flags: u32, device: i32) {
        create(context, device)
    }

    fn cuCtxDestroy @ 2000 | cuCtxDestroy_v2 @ 4000 (context: Handle) {
        driver::lock()?.destroy_context(context)
    }

    fn cuCtxAttach @ 2000 (context: Out<Handle>, _flags: u32) {
        let mut driver = driver::lock()?;
        let current = driver.current_context()?;
        context.set(current)?;
        driver.context(current)?.attached += 1;
        Ok(())
    }

    fn cuCtxDetach @ 2000 (context: Handle) {
        let mut driver = driver::lock()?;
        require(driver.current_context()? == context, Error::InvalidContext)?;
        if driver.context(context)?.attached == 1 {
            return driver.destroy_context(context);
        }
        driver.context(context)?.attached -= 1;
        Ok(())
    }

    fn cuDevicePrimaryCtxRetain @ 7000 (context: Out<Handle>, device: i32) {
        let mut driver = driver::lock()?;
        context.require()?;
        Ok(context.set(driver.retain_primary(device)?)?)
    }

    fn cuDevicePrimaryCtxRelease @ 7000 | cuDevicePrimaryCtxRelease_v2 @ 11000 (device: i32) {
        driver::lock()?.release_primary(device)
    }

    fn cuDevicePrimaryCtxReset @ 7000 | cuDevicePrimaryCtxReset_v2 @ 11000 (device: i32) {
        let mut driver = driver::lock()?;
        let handle = driver.primary(device)?.handle;
        driver.close_context(handle);
        Ok(())
    }

    fn cuDevicePrimaryCtxGetState @ 7000 (device: i32, flags: Out<u32>, active: Out<i32>) {
        let mut driver = driver::lock()?;
        let handle = driver.primary(device)?.handle;
        flags.set(0)?;
        Ok(active.set(driver.contexts.contains_key(&handle).into())?)
    }

    fn cuCtxPushCurrent @ 2000 | cuCtxPushCurrent_v2 @ 4000 (context: Handle) {
        require_known(context).map(|()| push_context(context))
    }

    fn cuCtxPopCurrent @ 2000 | cuCtxPopCurrent_v2 @ 4000 (context: Out<Handle>) {
        // Locking checks that the driver is initialised.
        drop(driver::lock()?);
        // The caller may pass null for the result.
        let _ = context.set(pop_context().ok_or(Error::InvalidContext)?);
        Ok(())
    }

    fn cuCtxSetCurrent @ 4000 (context: Handle) {
        if context != 0 {
            require_known(context)?;
        }
        pop_context();
        if context != 0 {
            push_context(context);
        }
        Ok(())
    }

    fn cuCtxGetCurrent @ 4000 (context: Out<Handle>) {
        let current = top_context().map_or_else(|| driver::lock().map(|_| 0), Ok)?;
        Ok(context.set(current)?)
    }

    fn cuCtxGetDevice @ 2000 (device: Out<i32>) { Ok(device.set(device_of(0)?)?) }
    fn cuCtxGetDevice_v2 @ 13000 (device: Out<i32>, context: Handle) { Ok(device.set(device_of(context)?)?) }

    fn cuCtxGetApiVersion @ 3020 (context: Handle, version: Out<u32>) {
        device_of(context)?;
        Ok(version.set(3020)?)
    }

    fn cuCtxGetStreamPriorityRange @ 5050 (least: Out<i32>, greatest: Out<i32>) {
        driver::lock()?.current_context()?;
        // The caller may pass null for either result.
        let _ = (least.set(0), greatest.set(0));
        Ok(())
    }

    fn cuCtxSynchronize @ 2000 () { synchronize(0) }
    fn cuCtxSynchronize_v2 @ 13000 (context: Handle) { synchronize(context) }
}
