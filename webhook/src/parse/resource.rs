//! Reads a container's extended resources: aliquot's own, and those through which it asks NVIDIA for a card.
//!
//! The webhook sees each amount as the API server prints it, which may not be as the user wrote it. For
//! example, 8000 arrives as "8k", and 0.3 as "300m".

use aliquot_cluster::Mode;
use aliquot_share::Memory;
use k8s_openapi::api::core::v1::{Container, Pod};

use super::keys;
use super::pod::{ContainerExt, PodExt};
use crate::config::Config;
use crate::refusal::Refusal;

/// A larger count of MiB would be a terabyte, so the user probably wrote bytes.
const MAX_COUNT: u64 = 999_999;
/// The start of the resources for instances of a Multi-Instance GPU (MIG).
const MIG_PREFIX: &str = "nvidia.com/mig-";

/// Describes a container's resource for a message.
pub fn field(container: &Container, key: &str) -> String {
    format!("container {:?}, resource {key}", container.name)
}

/// Returns the resource through which a container asks for at least one card. That is `card_resource`, or a
/// variant of NVIDIA's such as `nvidia.com/gpu.shared` or `nvidia.com/mig-1g.10gb`.
pub fn card_key<'a>(container: &'a Container, card_resource: &'a str) -> Option<&'a str> {
    let is_variant = |key: &&str| key.starts_with(MIG_PREFIX) || key.starts_with("nvidia.com/gpu.");
    let variants = container.limits().keys().map(String::as_str).filter(is_variant);
    std::iter::once(card_resource)
        .chain(variants)
        .find(|key| container.resource(key).is_some_and(|count| count != "0"))
}

/// Returns whether a container asks for a MIG instance.
pub fn asks_for_mig(container: &Container) -> bool {
    container.limits().keys().any(|key| key.starts_with(MIG_PREFIX))
}

/// Returns the mode in which a pod is admitted. A pod that asks for a MIG instance is always in attach mode,
/// because only NVIDIA's device plugin hands those out.
pub fn mode_for(pod: &Pod, config: &Config) -> Mode {
    if pod.user_containers().any(asks_for_mig) { Mode::Attach } else { config.mode }
}

/// Reads a resource that must be a whole number of at least 1. A refusal suggests what was probably meant.
pub fn count(container: &Container, key: &str) -> Result<Option<u64>, Refusal> {
    let Some(text) = container.resource(key) else { return Ok(None) };
    let (digits, scale) = text.strip_suffix('k').map_or((text, 1), |digits| (digits, 1000));
    if let Ok(count @ 1..=MAX_COUNT) = digits.parse::<u64>().map(|count| count.saturating_mul(scale)) {
        return Ok(Some(count));
    }

    let (fault, suggestion) = match (key, text.parse()) {
        (keys::MEMORY_MIB, Ok(Memory::Size(size))) => {
            ("is a size, but this resource is a count of MiB", size.mib())
        }
        (keys::MEMORY_MIB, _) => ("is not a count of MiB from 1 to 999999", 8192),
        (keys::CORES, _) => {
            // A user who wrote the fraction 0.3, which arrives as "300m", meant 30.
            let thousandths = text.strip_suffix('m').and_then(|digits| digits.parse::<u64>().ok());
            let percent = thousandths.filter(|count| (10..1000).contains(count)).map(|count| count / 10);
            ("is not a whole percentage", percent.unwrap_or(30))
        }
        _ => ("is not a count of cards", 1),
    };
    Err(Refusal::bad_value(field(container, key), text, fault, suggestion))
}
