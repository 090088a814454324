//! A real control plane on loopback, and a stand-in for the kubelet that starts real Docker containers.

mod certificate;
mod cluster;
mod control_plane;
mod docker;
mod kubelet;
mod manifests;
mod plugin;
mod prometheus;
mod service;
mod volumes;

use std::time::{Duration, Instant};

pub use certificate::new_certificate;
pub use cluster::{Cluster, NAMESPACE, SYSTEM, Server};
pub use control_plane::{ControlPlane, Daemon, Kubernetes, free_ports, http};
pub use docker::{Container, aliquot_image, docker, start_probe, workload_image};
pub use kubelet::{Node, RunningPod};
pub use manifests::{example, example_objects, list, pod, yaml_objects};
pub use plugin::Plugin;
pub use prometheus::Prometheus;
use serde_json::Value;

/// Polls until `check` has an answer. Its last error explains a time-out.
#[track_caller]
pub fn wait_for<T>(what: &str, mut check: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + Duration::from_secs(90);
    loop {
        match check() {
            Ok(answer) => return answer,
            Err(error) => assert!(Instant::now() < deadline, "gave up waiting for {what}: {error}"),
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// Polls until `read` gives what is wanted.
#[track_caller]
pub fn wait_until<T: PartialEq<U> + std::fmt::Debug, U>(what: &str, wanted: U, mut read: impl FnMut() -> T) {
    wait_for(what, || {
        Some(read()).filter(|now| *now != wanted).map_or(Ok(()), |now| Err(format!("{now:?}")))
    });
}

/// Polls until what `read` gives has `part` in it.
#[track_caller]
pub fn wait_for_text(part: &str, mut read: impl FnMut() -> String) {
    wait_for(&format!("{part:?}"), || Some(read()).filter(|now| !now.contains(part)).map_or(Ok(()), Err));
}

/// The elements of a JSON list, or none.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// A JSON string that must be there.
#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}
