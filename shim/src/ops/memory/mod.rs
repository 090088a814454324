//! Applies the memory cap to each kind of memory. Every module here knows what its kind of call is likely to take, and
//! how to undo it. The common steps of reserving, measuring and refusing are in `ops::accounting`.
//!
//! Start with [`linear`], which is the simplest and the most used.

pub mod arrays;
pub mod blocks;
pub mod code;
pub mod free;
pub mod graphs;
pub mod imports;
pub mod linear;
pub mod pageable;
mod placement;
pub mod pools;
