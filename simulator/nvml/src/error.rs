//! The `nvmlReturn_t` codes that the simulator returns.

use aliquot_simulator::abi::Null;

/// Every export's body returns this. `Ok` becomes `NVML_SUCCESS`.
pub type Result<T = ()> = std::result::Result<T, Error>;

/// Names an error. Each variant has NVML's own number.
#[derive(Clone, Copy, Debug)]
pub enum Error {
    Uninitialized = 1,
    InvalidArgument = 2,
    NotSupported = 3,
    NoPermission = 4,
    NotFound = 6,
    InsufficientSize = 7,
    DriverNotLoaded = 9,
    Timeout = 10,
    GpuIsLost = 15,
    ArgumentVersionMismatch = 25,
}

impl From<Null> for Error {
    fn from(_: Null) -> Self {
        Self::InvalidArgument
    }
}
