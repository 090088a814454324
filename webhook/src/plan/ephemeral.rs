//! Checks the ephemeral containers that `kubectl debug` adds to a running pod.
//!
//! Such a container has no share. It must therefore get no card, and must not reach a tenant's ledger or
//! aliquot's other volumes.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::{EnvVar, EphemeralContainer, Pod};

use crate::parse::injected;
use crate::parse::pod::{NO_DEVICES, PodExt, VISIBLE_DEVICES};
use crate::refusal::Refusal;

/// Returns the names of the ephemeral containers that an update adds, from which `apply` must hide the cards.
/// Returns none for a pod that has no share.
pub fn new_ephemeral_containers(old: &Pod, new: &Pod) -> Result<HashSet<String>, Refusal> {
    if injected::describe_first(old).is_none() {
        return Ok(HashSet::new());
    }
    let existing: HashSet<_> =
        old.spec().ephemeral_containers.iter().flatten().map(|known| &known.name).collect();
    let mut names = HashSet::new();
    for container in new.spec().ephemeral_containers.iter().flatten() {
        if existing.contains(&container.name) {
            continue;
        }
        if let Some(fault) = describe_bypass(container) {
            return Err(Refusal::Ephemeral { container: container.name.clone(), fault });
        }
        names.insert(container.name.clone());
    }
    Ok(names)
}

/// Describes how the container would bypass the pod's share, if it would.
fn describe_bypass(container: &EphemeralContainer) -> Option<String> {
    if let Some(mount) =
        container.volume_mounts.iter().flatten().find(|mount| injected::is_volume(&mount.name))
    {
        return Some(format!("mounts the volume {}", mount.name));
    }
    let shows_cards =
        |variable: &EnvVar| variable.name == VISIBLE_DEVICES && variable.value.as_deref() != Some(NO_DEVICES);
    container.env.iter().flatten().any(shows_cards).then(|| format!("sets {VISIBLE_DEVICES}"))
}
