//! The messages and servers that `build.rs` generates from the files in `proto/`. The cluster tests check
//! them by calling the agent with the protocol definitions from a real kubelet.

/// The protocol with which the kubelet discovers a plugin.
pub mod registration {
    tonic::include_proto!("pluginregistration");
}

/// The protocol with which the kubelet has a Dynamic Resource Allocation (DRA) driver prepare claims.
pub mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}
