//! The first layer: what a share is, how it is written down, and which limits follow from it.
//!
//! Everything else in aliquot builds on these types, and they import nothing from the rest of the crate.

pub mod effective;
pub mod locations;
pub mod policy;
mod quantity;
mod serde_text;
mod share;
pub mod status;
pub mod time;
mod uuid;
pub mod variables;

pub use quantity::{Bytes, Cores, InvalidValue, Memory, Percent, Priority, Switch};
pub use share::Share;
pub use uuid::{InvalidUuid, Uuid};
