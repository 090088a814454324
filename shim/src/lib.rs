//! `libaliquot.so`, the shim. It is preloaded into every process of a tenant, and holds them all to one share.
//!
//! It has four layers, and each imports only those below it in this table:
//!
//! | Layer | What it holds |
//! | --- | --- |
//! | `hooks` | The C exports that stand in for the driver's functions, and for `dlsym` |
//! | `ops` | The logic: what to do before and after each call to the driver |
//! | `state` | The tenant, its cards, contexts and allocations, and the order of their locks |
//! | `base` | The clock, threads, the loader and the shim's own calls to the driver. It knows no tenant |
//!
//! To follow one call through them all, start at `cuMemAlloc_v2` in `hooks/memory.rs`. The shim starts no
//! thread and opens no file until the program uses CUDA or NVML. `ops/startup.rs` has the little that it does before.

#[cfg(not(all(target_os = "linux", target_env = "gnu", target_arch = "x86_64")))]
compile_error!("the shim is written for x86-64 Linux with glibc");

#[cfg(test)]
mod abi_tests;
mod base;
mod hooks;
mod ops;
mod state;
