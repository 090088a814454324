//! What the webhook and the agent agree on, and how both talk to the API server.
//!
//! An agent tells the webhook of its [`Card`]s through its node. The webhook tells the agent of a pod's
//! [`Booking`] through the pod and its claim.

#![forbid(unsafe_code)]

pub mod api;
mod booking;
mod cache;
mod card;
mod hold;
pub mod json;
pub mod names;
pub mod service;

pub use booking::{Booking, Stage, Tenant};
pub use cache::{Cache, Key};
pub use card::{Card, Room};
pub use hold::Hold;

/// Who hands out the cards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Mode {
    /// Something else does, usually NVIDIA's device plugin
    #[default]
    Attach,
    /// aliquot does, through dynamic resource allocation
    Dra,
}
