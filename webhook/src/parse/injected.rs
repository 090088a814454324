//! The fields that the webhook injects into a pod: annotations, a label, a claim and volumes.
//!
//! `apply` writes these fields, and this module names them and reads them back. A new pod can already have
//! them, because the API server may call the webhook twice for one pod, and because users copy running pods.

use std::collections::BTreeMap;

use aliquot_cluster::Booking;
use aliquot_cluster::names::{
    BOOKING, CHARGED_AS, HOLD, LEDGER_VOLUME_PREFIX, POD_CLAIM, POLICY_PREFIX, TEMPLATE_LABEL,
};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::pod::PodExt;

/// The annotation with the image that the webhook gave the installer, before any other webhook changed it.
pub const INSTALLER_IMAGE: &str = "installer.aliquot.dev/image";
/// The annotation with the resources that the webhook added to each container, and the count of cards that
/// it removed. It lets a later admission restore what the user wrote.
pub const CHANGED_RESOURCES: &str = "booking.aliquot.dev/resources";

/// The volume into which the installer copies the library, in attach mode.
pub const LIBRARY_VOLUME: &str = "aliquot-library";
/// The start of the name of the volume with a tenant's policy, in attach mode.
pub const POLICY_VOLUME_PREFIX: &str = "aliquot-policy-";
/// The start of the name of every ResourceClaimTemplate that the webhook makes, in dra mode.
pub const TEMPLATE_PREFIX: &str = "aliquot-share-";

/// Maps a container's name to some of its resources, each with its amount.
pub type ResourcesByContainer = BTreeMap<String, BTreeMap<String, u64>>;

/// Returns whether only the webhook may write this annotation.
pub fn is_annotation(key: &str) -> bool {
    key.starts_with(POLICY_PREFIX)
        || [BOOKING, CHARGED_AS, HOLD, CHANGED_RESOURCES, INSTALLER_IMAGE].contains(&key)
}

/// Returns whether a volume, or a mount, has one of the names that attach mode uses.
pub fn is_volume(name: &str) -> bool {
    name == LIBRARY_VOLUME || name.starts_with(POLICY_VOLUME_PREFIX) || name.starts_with(LEDGER_VOLUME_PREFIX)
}

/// Describes the pod's first injected annotation or label for a message, or returns `None` if it has none.
pub fn describe_first(pod: &Pod) -> Option<String> {
    if let Some(key) = pod.annotations().keys().find(|key| is_annotation(key)) {
        return Some(format!("the annotation {key}"));
    }
    pod.labels().contains_key(TEMPLATE_LABEL).then(|| format!("the label {TEMPLATE_LABEL}"))
}

/// Returns whether the pod has the claim that dra mode adds.
pub fn has_claim(pod: &Pod) -> bool {
    pod.spec().resource_claims.iter().flatten().any(|claim| claim.name == POD_CLAIM)
}

/// Returns whether attach mode has admitted the pod, or the pod that it is a copy of.
pub fn was_attached(pod: &Pod) -> bool {
    // `kubectl debug` copies a pod without its annotations, so the spec is examined too.
    let has_library = pod.spec().volumes.iter().flatten().any(|volume| volume.name == LIBRARY_VOLUME);
    pod.annotation(INSTALLER_IMAGE).is_some() || (pod.installer().is_some() && has_library)
}

/// Returns the key of the annotation with a container's policy.
pub fn policy_key(container: &str) -> String {
    format!("{POLICY_PREFIX}{container}")
}

/// Returns the name of each container that has a policy, with the text of that policy.
pub fn policies(pod: &Pod) -> impl Iterator<Item = (&str, &str)> {
    pod.annotations().iter().filter_map(|(key, text)| Some((key.strip_prefix(POLICY_PREFIX)?, text.as_str())))
}

/// Reads the [`CHANGED_RESOURCES`] annotation. One that is absent or unreadable counts as empty.
pub fn changed_resources(pod: &Pod) -> ResourcesByContainer {
    pod.annotation(CHANGED_RESOURCES).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

/// Returns the text of the annotation that records a booking. It is JSON with sorted keys.
pub fn encode_booking(booking: &Booking) -> String {
    serde_json::json!(booking).to_string()
}
