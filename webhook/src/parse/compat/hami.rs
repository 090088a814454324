//! Reads HAMi's resources, annotations and variables, for `translate`.
//!
//! HAMi's lists of models and UUIDs are not translated. `parse::card_choice` reads those as they are.

use aliquot_share::{Memory, Percent, Priority};
use k8s_openapi::api::core::v1::{Container, EnvVar, Pod};
use kube::ResourceExt;

use super::common::{CompatShare, cores, memory, no_equivalent, whole_number};
use crate::config::HamiConfig;
use crate::parse::pod::{ContainerExt, PodExt};
use crate::refusal::Refusal;

/// HAMi's annotation for choosing among a node's cards.
const CARD_POLICY: &str = "hami.io/gpu-scheduler-policy";

/// Returns the share that a container asks of HAMi.
///
/// HAMi gives whole cards to a container that has only a count of cards. That count is usually NVIDIA's own
/// resource, so it is read in HAMi's way only if `count_alone_is_a_request` is true.
pub fn share(
    container: &Container,
    names: &HamiConfig,
    count_alone_is_a_request: bool,
    has_board: bool,
) -> Result<Option<CompatShare>, Refusal> {
    let amounts = [&names.memory, &names.memory_percentage, &names.cores, &names.priority];
    let has_amount = amounts.iter().any(|key| container.resource(key).is_some());
    let cards = match whole_number(container, &names.count)? {
        None if has_amount => 1,
        Some(cards @ 1..) if has_amount || count_alone_is_a_request => cards,
        _ => return Ok(None),
    };
    let memory = memory(container, &names.memory, names.memory_factor, &names.memory_percentage)?;
    // In HAMi, a container that has all of a card's memory also has all of its time, unless it says
    // otherwise.
    let default_percent = (memory == Memory::Part(Percent::ALL)).then_some(100);
    let percent = whole_number(container, &names.cores)?.or(default_percent);
    let is_exclusive = percent >= Some(100);
    let priority = match whole_number(container, &names.priority)? {
        Some(0) => Some(Priority::High),
        Some(_) => Some(Priority::Low),
        // HAMi's default is low. It is set only where priority has an effect: on a shared card with a board.
        None => (has_board && !is_exclusive).then_some(Priority::Low),
    };
    Ok(Some(CompatShare {
        container: container.name.clone(),
        system: "HAMi",
        cards,
        memory: Some(memory),
        cores: cores(percent),
        priority,
        is_exclusive,
        resources: amounts.into_iter().chain([&names.count]).cloned().collect(),
    }))
}

/// Returns the value of `aliquot.dev/placement` that matches the pod's card policy.
pub fn placement(pod: &Pod) -> Option<&'static str> {
    match pod.annotation(CARD_POLICY)? {
        "binpack" => Some("pack"),
        "spread" => Some("spread"),
        _ => None,
    }
}

/// Returns a warning for each of HAMi's annotations and variables that aliquot cannot honour.
pub fn warnings(pod: &Pod) -> Vec<String> {
    let annotations = pod.annotations().iter().filter_map(|(key, value)| annotation_warning(key, value));
    let variables = pod.user_containers().flat_map(|container| container.env.iter().flatten());
    annotations.chain(variables.filter_map(variable_warning)).collect()
}

fn annotation_warning(key: &str, value: &str) -> Option<String> {
    let result = match (key, value) {
        ("nvidia.com/numa-bind", "false") | ("nvidia.com/vgpu-mode", "hami-core") => return None,
        (CARD_POLICY, "binpack" | "spread") => return None,
        ("nvidia.com/numa-bind", _) => "the pod's cards may be on different NUMA nodes",
        ("nvidia.com/vgpu-mode", _) => "the pod gets a share of a whole card",
        ("hami.io/node-scheduler-policy", _) => "the scheduler's profile chooses the node",
        (CARD_POLICY | "hami.io/device-scoring-weights", _) => "aliquot.dev/placement chooses the card",
        _ if key.starts_with("hami.io/") => "it is ignored",
        _ => return None,
    };
    Some(no_equivalent(format_args!("{key}: {value:.40}"), result))
}

fn variable_warning(variable: &EnvVar) -> Option<String> {
    let value = variable.value.as_deref()?.to_lowercase();
    let result = match (variable.name.as_str(), value.as_str()) {
        (_, "" | "0" | "false") => return None,
        ("CUDA_DISABLE_CONTROL", _) | ("GPU_CORE_UTILIZATION_POLICY", "disable") => {
            "the share is still enforced"
        }
        ("CUDA_OVERSUBSCRIBE", _) => "memory is not moved to the host",
        ("ACTIVE_OOM_KILLER", _) => "an allocation that exceeds the share fails, and nothing is killed",
        _ => return None,
    };
    Some(no_equivalent(format_args!("the variable {}", variable.name), result))
}
