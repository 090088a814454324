//! The calls that the shim itself makes to CUDA and NVML, wrapped as safe functions. They go straight to the
//! driver, past the hooks. An old or restricted driver may lack any function, so every call can fail.

pub mod cuda;
mod functions;
pub mod nvml;
mod nvml_link;

pub use nvml_link::NvmlLink;
