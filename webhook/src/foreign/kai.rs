//! The annotations of the KAI scheduler.

use aliquot_share::{Bytes, Memory};
use serde_json::Value;

use super::{Wish, no_equivalent};
use crate::pod::{self, items, name_of};
use crate::refusal::Refusal;
use crate::request::keys;

const FRACTION: &str = "gpu-fraction";
const MEMORY: &str = "gpu-memory";
const CARDS: &str = "gpu-fraction-num-devices";
const CONTAINER: &str = "gpu-fraction-container-name";
const QUEUE: &str = "kai.scheduler/queue";

fn annotation(pod: &Value, key: &str) -> Option<String> {
    pod::text(&pod["metadata"]["annotations"][key]).map(|text| text.trim().to_owned())
}

fn container_name(pod: &Value) -> String {
    let first = || items(&pod["spec"]["containers"]).first().map(name_of).unwrap_or_default().to_owned();
    let earlier = || crate::marks::policies(pod).next().map(|(name, _)| name.to_owned());
    annotation(pod, CONTAINER).or_else(earlier).unwrap_or_else(first)
}

pub(super) fn wish(pod: &Value) -> Result<Option<Wish>, Refusal> {
    let misspelt = |key, text: &str, fault, meant: &str| {
        Refusal::spelling(format!("annotation {key}"), text, fault, meant)
    };
    let container = container_name(pod);
    let memory = match (annotation(pod, FRACTION), annotation(pod, MEMORY)) {
        (None, None) => return Ok(None),
        (Some(fraction), Some(mib)) => {
            let (first, second) = (format!("{FRACTION}: {fraction:.40}"), format!("{MEMORY}: {mib:.40}"));
            return Err(Refusal::Disagreement { container, first, second });
        }
        (Some(text), None) => (text.parse::<f64>().ok().filter(|fraction| *fraction < 1.0))
            .and_then(|fraction| format!("{:.2}%", fraction * 100.0).parse().ok())
            .ok_or_else(|| misspelt(FRACTION, &text, "is not a fraction between 0 and 1", "0.5"))?,
        (None, Some(text)) => (text.parse().ok())
            .and_then(|mib| Memory::spread(Bytes::from_mib(mib), 1).ok())
            .ok_or_else(|| misspelt(MEMORY, &text, "is not a count of MiB", "2000"))?,
    };
    let cards = annotation(pod, CARDS).map_or(Ok(1), |text| {
        text.parse()
            .ok()
            .filter(|&cards| cards > 0)
            .ok_or_else(|| misspelt(CARDS, &text, "is not a count of cards", "2"))
    })?;
    let names = || pod::containers(pod).map(name_of);
    if !names().any(|name| name == container) {
        let fault = "names a container that the pod does not have";
        return Err(misspelt(CONTAINER, &container, fault, keys::nearest(&container, names())));
    }
    Ok(Some(Wish { container, system: "KAI", cards, memory: Some(memory), ..Wish::default() }))
}

/// Programs that were written for KAI size themselves by this variable.
pub(super) fn set_portion(pod: &mut Value) {
    let (Some(fraction), name) = (annotation(pod, FRACTION), container_name(pod)) else { return };
    for container in pod::containers_mut(pod).filter(|it| name_of(it) == name) {
        pod::set_variable(container, "GPU_PORTION", &fraction);
    }
}

pub(super) fn warnings(pod: &Value) -> Vec<String> {
    let queue =
        pod["metadata"]["labels"].get(QUEUE).map(|_| no_equivalent(QUEUE, "use Kueue or a ResourceQuota"));
    let has_no_portion =
        annotation(pod, MEMORY).map(|_| format!("GPU_PORTION is set only for {FRACTION}, not {MEMORY}"));
    queue.into_iter().chain(has_no_portion).collect()
}
