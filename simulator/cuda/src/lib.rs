//! A `libcuda.so.1` for simulated cards.
//!
//! The library tracks contexts, memory, streams and graphs as a real driver does, but it runs no device code:
//! a kernel only takes time. The cards themselves, which all processes share, are in the `aliquot-simulator`
//! crate. This crate holds what a driver knows about one process.
//!
//! The code has four layers, and each imports only from the ones above it:
//!
//! | Layer | Job |
//! | --- | --- |
//! | `base` | Provides error codes, handles, the `exports!` macro and the open machine. |
//! | `state` | Defines the driver's objects, and the `Driver` that holds them all behind one lock. |
//! | `ops` | Implements what the driver does with those objects, mostly as methods of `Driver`. |
//! | `api` | Exports NVIDIA's C functions, which check their arguments and call `ops`. |
//!
//! The `Driver` lock is always taken before the machine's lock.

#![allow(non_snake_case, reason = "the exports have NVIDIA's names")]

#[macro_use]
mod base;

mod api;
mod ops;
mod state;
