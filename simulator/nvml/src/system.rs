//! Questions that concern no card: the driver's versions, process names, and the texts of error codes.

use std::ffi::c_char;

use aliquot_simulator::abi::Out;
use aliquot_simulator::{CUDA_VERSION, DRIVER_VERSION};

use crate::error::Error;
use crate::export::machine;
use crate::reply::write_text;

/// Returns the first word of a process's command line, or `None` if the caller's namespace has no such PID.
pub fn process_name(pid: u32) -> Option<String> {
    let command_line = std::fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    command_line.split(|&byte| byte == 0).next().map(|name| String::from_utf8_lossy(name).into_owned())
}

// This function returns a string and not an error code, so `exports!` cannot declare it.
#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: u32) -> *const c_char {
    let text = match code {
        0 => c"Success",
        1 => c"Uninitialized",
        2 => c"Invalid Argument",
        3 => c"Not Supported",
        4 => c"Insufficient Permissions",
        6 => c"Not Found",
        7 => c"Insufficient Size",
        9 => c"Driver Not Loaded",
        10 => c"Timeout",
        13 => c"Function Not Found",
        15 => c"GPU is lost",
        25 => c"Argument Version Mismatch",
        _ => c"Unknown Error",
    };
    text.as_ptr()
}

exports! {
    fn nvmlSystemGetDriverVersion (version: Out<c_char>, capacity: u32) {
        write_text(version, capacity, DRIVER_VERSION)
    }

    fn nvmlSystemGetNVMLVersion (version: Out<c_char>, capacity: u32) {
        write_text(version, capacity, &format!("{}.{DRIVER_VERSION}", CUDA_VERSION / 1000))
    }

    fn nvmlSystemGetCudaDriverVersion | nvmlSystemGetCudaDriverVersion_v2 (version: Out<i32>) {
        Ok(version.set(CUDA_VERSION)?)
    }

    fn nvmlSystemGetProcessName (pid: u32, name: Out<c_char>, capacity: u32) {
        machine()?;
        Ok(name.set_text(&process_name(pid).ok_or(Error::NotFound)?, capacity as usize)?)
    }
}
