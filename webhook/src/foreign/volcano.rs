//! The resources of Volcano's vGPU device plugin.

use serde_json::Value;

use super::{Wish, cores, memory, no_equivalent, number};
use crate::pod::{self, name_of};
use crate::refusal::Refusal;

const COUNT: &str = "volcano.sh/vgpu-number";
const MEMORY: &str = "volcano.sh/vgpu-memory";
const PERCENTAGE: &str = "volcano.sh/vgpu-memory-percentage";
const CORES: &str = "volcano.sh/vgpu-cores";
const MODE: &str = "volcano.sh/vgpu-mode";

pub(super) fn wish(container: &Value, memory_factor: u64) -> Result<Option<Wish>, Refusal> {
    let resources = [COUNT, MEMORY, PERCENTAGE, CORES];
    let cards = number(container, COUNT)?.unwrap_or(1);
    if cards == 0 || resources.iter().all(|key| pod::resource(container, key).is_none()) {
        return Ok(None);
    }
    Ok(Some(Wish {
        container: name_of(container).to_owned(),
        system: "Volcano",
        cards,
        memory: Some(memory(container, MEMORY, memory_factor, PERCENTAGE)?),
        cores: cores(number(container, CORES)?),
        is_exclusive: number(container, CORES)? >= Some(100),
        resources: resources.map(str::to_owned).into(),
        ..Wish::default()
    }))
}

pub(super) fn warnings(pod: &Value) -> Vec<String> {
    let mode = pod::text(&pod["metadata"]["annotations"][MODE]).filter(|mode| mode != "hami-core");
    Vec::from_iter(
        mode.map(|mode| no_equivalent(format_args!("{MODE}: {mode:.40}"), "it gets a share of a whole card")),
    )
}
