//! Green contexts. The simulator charges for their memory, but does not divide multiprocessors between them.

use aliquot_simulator::abi::Out;

use crate::base::error::{Error, Result};
use crate::base::handle::Handle;
use crate::state::driver;

/// Returns the device of a green context, and fails for any other context.
fn device_of(green: Handle) -> Result<i32> {
    let mut driver = driver::lock()?;
    let context = driver.context(green)?;
    context.parent.map(|_| context.device).ok_or(Error::InvalidContext)
}

exports! {
    // Resources and their descriptions have no content, so these two calls only need to succeed.
    fn cuDeviceGetDevResource @ 12040 (device: i32) { driver::lock()?.card(device).map(drop) }
    fn cuDevResourceGenerateDesc @ 12040 (description: Out<Handle>) {
        Ok(description.set(driver::lock()?.new_handle())?)
    }

    fn cuGreenCtxCreate @ 12040 (green: Out<Handle>, _description: Handle, device: i32) {
        let mut driver = driver::lock()?;
        green.require()?;
        Ok(green.set(driver.create_green_context(device)?)?)
    }

    fn cuCtxFromGreenCtx @ 12040 (context: Out<Handle>, green: Handle) {
        device_of(green)?;
        Ok(context.set(green)?)
    }

    fn cuGreenCtxDestroy @ 12040 (green: Handle) {
        let device = device_of(green)?;
        let mut driver = driver::lock()?;
        driver.close_context(green);
        driver.release_primary(device)
    }
}
