//! A `libnvidia-ml.so.1` for simulated cards, with enough in it for NVIDIA's own `nvidia-smi`.

#![allow(non_snake_case, reason = "the exports have NVIDIA's names")]

#[macro_use]
mod export;

mod absent;
mod device;
mod event;
mod mig;
mod private_table;
mod process;
mod sensors;
mod system;
