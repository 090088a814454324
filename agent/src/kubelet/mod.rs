//! The agent's interface with the kubelet: the gRPC socket, and the layout of the kubelet's folder.
//!
//! This module knows the protocols, and nothing about cards or shares. `modes::dra` implements the
//! [`DraPlugin`](proto::dra::dra_plugin_server::DraPlugin) service and passes it to [`serve`].

pub mod paths;
pub mod proto;
mod registration;
mod server;

pub use server::serve;
