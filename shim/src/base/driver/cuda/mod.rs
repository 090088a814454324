//! CUDA's driver API, as far as the shim uses it: `handles` has the opaque types, `layouts` has the structures
//! and constants, and `calls` has the functions.

mod calls;
mod handles;
mod layouts;

pub use calls::*;
pub use handles::*;
pub use layouts::*;
