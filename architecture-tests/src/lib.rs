//! Finds the imports between the files of a crate, so that tests can check their direction.
//!
//! `source` reads a crate's modules, `resolve` follows each path to the file that defines its item, and `imports`
//! looks for circles in the result. The rules for aliquot's own crates are in `tests/layers.rs`.

mod imports;
mod resolve;
mod source;

pub use imports::{Import, circles, imports};
