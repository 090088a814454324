//! Setting and reading a context's limits. Only the two limits that take memory are supported.

use aliquot_simulator::abi::Out;

use crate::base::error::Error;
use crate::state::driver;

// These are values of `CUlimit`.
const STACK: u32 = 0;
const HEAP: u32 = 2;

exports! {
    fn cuCtxSetLimit @ 3010 (limit: u32, value: u64) {
        let mut driver = driver::lock()?;
        let context = driver.current_context()?;
        match limit {
            STACK => driver.set_stack_limit(context, value),
            HEAP => driver.context(context).map(|context| context.limits.heap.value = value),
            _ => Err(Error::UnsupportedLimit),
        }
    }

    fn cuCtxGetLimit @ 3010 (value: Out<u64>, limit: u32) {
        let driver = driver::lock()?;
        let limits = driver.contexts[&driver.current_context()?].limits;
        match limit {
            STACK => Ok(value.set(limits.stack.value)?),
            HEAP => Ok(value.set(limits.heap.value)?),
            _ => Err(Error::UnsupportedLimit),
        }
    }
}
