//! Reads the resources and the annotation of Volcano's vGPU device plugin, for `translate`.

use k8s_openapi::api::core::v1::{Container, Pod};

use super::common::{CompatShare, cores, memory, no_equivalent, whole_number};
use crate::parse::pod::{ContainerExt, PodExt};
use crate::refusal::Refusal;

const COUNT: &str = "volcano.sh/vgpu-number";
const MEMORY: &str = "volcano.sh/vgpu-memory";
const PERCENTAGE: &str = "volcano.sh/vgpu-memory-percentage";
const CORES: &str = "volcano.sh/vgpu-cores";
const MODE: &str = "volcano.sh/vgpu-mode";

/// Returns the share that a container asks of Volcano.
pub fn share(container: &Container, mib_per_unit: u64) -> Result<Option<CompatShare>, Refusal> {
    let resources = [COUNT, MEMORY, PERCENTAGE, CORES];
    let cards = whole_number(container, COUNT)?.unwrap_or(1);
    if cards == 0 || resources.iter().all(|key| container.resource(key).is_none()) {
        return Ok(None);
    }
    let memory = memory(container, MEMORY, mib_per_unit, PERCENTAGE)?;
    let percent = whole_number(container, CORES)?;
    Ok(Some(CompatShare {
        container: container.name.clone(),
        system: "Volcano",
        cards,
        memory: Some(memory),
        cores: cores(percent),
        priority: None,
        is_exclusive: percent >= Some(100),
        resources: resources.map(str::to_owned).into(),
    }))
}

/// Returns a warning if the pod asks for a way of sharing, such as MIG, that aliquot does not offer.
pub fn warning(pod: &Pod) -> Option<String> {
    let mode = pod.annotation(MODE).filter(|&mode| mode != "hami-core")?;
    Some(no_equivalent(format_args!("{MODE}: {mode:.40}"), "the pod gets a share of a whole card"))
}
