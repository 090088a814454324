//! Moves a pod away from a scheduler that has been removed, for which it would wait for ever. `translate` calls it for
//! every pod, whether or not the pod has a share.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::common::no_equivalent;
use super::kai;
use crate::config::Config;
use crate::parse::pod::{DEFAULT_SCHEDULER, PodExt};
use crate::parse::rewrite::{PodRewriter, Rewrite};

/// These labels and annotations put a pod in one of KAI's or Volcano's queues.
const QUEUES: [&str; 4] =
    ["kai.scheduler/queue", "runai/queue", "scheduling.volcano.sh/queue-name", "volcano.sh/queue-name"];
/// These ask for nodes or cards that are close to each other.
const TOPOLOGIES: [&str; 2] = ["kai.scheduler/topology", "volcano.sh/numa-topology-policy"];
/// These put it in a group whose pods must all start together.
const GROUPS: [&str; 4] = [
    "pod-group-name",
    "scheduling.k8s.io/group-name",
    "scheduling.volcano.sh/group-name",
    "scheduling.volcano.sh/group-min-member",
];

/// Gives the pod to the default scheduler if it names a retired one, and returns the warnings.
///
/// A pod with no share stays where it is if it asks for anything that only that scheduler provides, such as a
/// queue or a joint start. The cluster may still run the scheduler for such pods.
pub fn replace_if_retired(rewriter: &mut PodRewriter, config: &Config, has_share: bool) -> Vec<String> {
    let (scheduler, lost) =
        (rewriter.pod().spec().scheduler_name.clone(), warnings(&rewriter.pod().metadata));
    match scheduler {
        Some(name) if config.compat.retired_schedulers.contains(&name) => {
            if !has_share && (!lost.is_empty() || kai::container_keys(rewriter.pod()).next().is_some()) {
                return vec![format!(
                    "the scheduler {name:?} is listed as retired; if it is gone, this pod will wait until you remove its schedulerName"
                )];
            }
            rewriter.push(Rewrite::SetScheduler(DEFAULT_SCHEDULER.into()));
            let moved =
                format!("the scheduler {name:?} is retired, so the default scheduler places this pod");
            [moved].into_iter().chain(lost).collect()
        }
        _ if has_share && is_default(scheduler.as_ref(), config) => lost,
        _ => Vec::new(),
    }
}

/// Returns whether the default scheduler will place a pod that names this one.
pub fn is_default(scheduler: Option<&String>, config: &Config) -> bool {
    scheduler.is_none_or(|name| name == DEFAULT_SCHEDULER || config.compat.retired_schedulers.contains(name))
}

/// Returns a warning for each queue, group and topology of an object's, none of which the default scheduler knows.
pub fn warnings(metadata: &ObjectMeta) -> Vec<String> {
    let has =
        |key: &&str| metadata.labels.iter().chain(&metadata.annotations).any(|map| map.contains_key(*key));
    let queues = QUEUES.into_iter().filter(has).map(|key| no_equivalent(key, "use Kueue or a ResourceQuota"));
    let groups =
        GROUPS.into_iter().filter(has).map(|key| no_equivalent(key, "the pods are placed one by one"));
    let topologies = TOPOLOGIES
        .into_iter()
        .filter(has)
        .map(|key| no_equivalent(key, "use affinity or the topology manager"));
    queues.chain(groups).chain(topologies).collect()
}
