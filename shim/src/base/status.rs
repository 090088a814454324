//! The status code that every CUDA and NVML function returns, and that every hook returns in its place.

/// Holds a `CUresult` or an `nvmlReturn_t`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u32);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const CUDA_INVALID_VALUE: Self = Self(1);
    pub const CUDA_OUT_OF_MEMORY: Self = Self(2);
    pub const CUDA_NOT_READY: Self = Self(600);
    pub const CUDA_NOT_PERMITTED: Self = Self(800);
    pub const CUDA_NOT_SUPPORTED: Self = Self(801);
    pub const CUDA_CAPTURE_IMPLICIT: Self = Self(906);
    pub const NVML_UNINITIALIZED: Self = Self(1);
    pub const NVML_NOT_SUPPORTED: Self = Self(3);
    pub const NVML_NO_PERMISSION: Self = Self(4);
    pub const NVML_NOT_FOUND: Self = Self(6);
    pub const NVML_INSUFFICIENT_SIZE: Self = Self(7);
    pub const NVML_FUNCTION_NOT_FOUND: Self = Self(13);
    pub const NVML_VERSION_MISMATCH: Self = Self(25);
    /// Both libraries use this number for an unknown error.
    pub const UNKNOWN: Self = Self(999);

    pub fn into_result(self) -> Result<(), Self> {
        if self == Self::SUCCESS { Ok(()) } else { Err(self) }
    }
}
