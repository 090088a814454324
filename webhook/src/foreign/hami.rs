//! HAMi's resources and annotations. Its lists of models and UUIDs are read in `request::choice`.

use aliquot_cluster::Mode;
use aliquot_cluster::json::{entries, items, string};
use aliquot_share::{Memory, Percent, Priority};
use serde_json::Value;

use super::{Wish, cores, memory, no_equivalent, number};
use crate::pod::{self, name_of};
use crate::refusal::Refusal;

const CARD_POLICY: &str = "hami.io/gpu-scheduler-policy";

/// HAMi's operators can rename each resource.
#[derive(clap::Args)]
#[group(id = "hami")]
pub struct Options {
    /// HAMi's resource for the number of cards
    #[arg(long, value_name = "NAME", default_value = "nvidia.com/gpu")]
    hami_count: String,
    /// HAMi's resource for memory
    #[arg(long, value_name = "NAME", default_value = "nvidia.com/gpumem")]
    hami_memory: String,
    /// The MiB in one unit of that resource
    #[arg(long, value_name = "MIB", default_value_t = 1)]
    hami_memory_factor: u64,
    /// HAMi's resource for a percentage of memory
    #[arg(long, value_name = "NAME", default_value = "nvidia.com/gpumem-percentage")]
    hami_memory_percentage: String,
    /// HAMi's resource for cores
    #[arg(long, value_name = "NAME", default_value = "nvidia.com/gpucores")]
    hami_cores: String,
    /// HAMi's resource for priority
    #[arg(long, value_name = "NAME", default_value = "nvidia.com/priority")]
    hami_priority: String,
}

/// `takes_bare_card` says whether a number of cards alone is a request to HAMi.
pub(super) fn wish(
    container: &Value,
    names: &Options,
    takes_bare_card: bool,
    mode: Mode,
) -> Result<Option<Wish>, Refusal> {
    let amounts =
        [&names.hami_memory, &names.hami_memory_percentage, &names.hami_cores, &names.hami_priority];
    let has_amount = amounts.iter().any(|key| pod::resource(container, key).is_some());
    let cards = match number(container, &names.hami_count)? {
        None if has_amount => 1,
        Some(cards @ 1..) if has_amount || takes_bare_card => cards,
        _ => return Ok(None),
    };
    let memory =
        memory(container, &names.hami_memory, names.hami_memory_factor, &names.hami_memory_percentage)?;
    let percent =
        number(container, &names.hami_cores)?.or((memory == Memory::Part(Percent::ALL)).then_some(100));
    let is_exclusive = percent >= Some(100);
    let priority = match number(container, &names.hami_priority)? {
        Some(0) => Some(Priority::High),
        Some(_) => Some(Priority::Low),
        // Low is HAMi's default. It matters only where a pod can have neighbours and see them.
        None => (mode == Mode::Dra && !is_exclusive).then_some(Priority::Low),
    };
    Ok(Some(Wish {
        container: name_of(container).to_owned(),
        system: "HAMi",
        cards,
        memory: Some(memory),
        cores: cores(percent),
        priority,
        is_exclusive,
        resources: amounts.into_iter().chain([&names.hami_count]).cloned().collect(),
    }))
}

pub(super) fn placement(pod: &Value) -> Option<&'static str> {
    match string(&pod["metadata"]["annotations"][CARD_POLICY]) {
        "binpack" => Some("pack"),
        "spread" => Some("spread"),
        _ => None,
    }
}

pub(super) fn warnings(pod: &Value) -> Vec<String> {
    let of_annotation = |(key, value): (&str, &Value)| {
        let result = match (key, string(value)) {
            ("nvidia.com/numa-bind", "false") | ("nvidia.com/vgpu-mode", "hami-core") => return None,
            (CARD_POLICY, "binpack" | "spread") => return None,
            ("nvidia.com/numa-bind", _) => "its cards may be on different NUMA nodes",
            ("nvidia.com/vgpu-mode", _) => "it gets a share of a whole card",
            ("hami.io/node-scheduler-policy", _) => "the scheduler's profile chooses the node",
            (CARD_POLICY | "hami.io/device-scoring-weights", _) => "aliquot.dev/placement chooses the card",
            _ if key.starts_with("hami.io/") => "it is ignored",
            _ => return None,
        };
        Some(no_equivalent(format_args!("{key}: {:.40}", string(value)), result))
    };
    let of_variable = |variable: &Value| {
        let value = string(&variable["value"]).to_lowercase();
        let result = match (name_of(variable), value.as_str()) {
            (_, "" | "0" | "false") => return None,
            ("CUDA_DISABLE_CONTROL", _) | ("GPU_CORE_UTILIZATION_POLICY", "disable") => {
                "the share is enforced"
            }
            ("CUDA_OVERSUBSCRIBE", _) => "memory is not moved to the host",
            ("ACTIVE_OOM_KILLER", _) => "an allocation past the share fails, and nothing is killed",
            _ => return None,
        };
        Some(no_equivalent(format_args!("the variable {}", name_of(variable)), result))
    };
    let variables =
        pod::containers(pod).flat_map(|container| items(&container["env"])).filter_map(of_variable);
    entries(&pod["metadata"]["annotations"]).filter_map(of_annotation).chain(variables).collect()
}
