//! From a process that the driver lists to its container. The agent is in the host's PID namespace.

use std::collections::HashMap;
use std::fs;
use std::sync::Arc;

use aliquot_share::Uuid;

use crate::driver::{Process, Survey};
use crate::pods::Pod;

/// A container's process on a card.
pub struct Sighting {
    pub pod_uid: String,
    pub container: String,
    pub card: Uuid,
    pub process: Process,
    /// Its PID in each namespace that it is in. The library knows it by one of them.
    pub pids: Vec<u32>,
}

/// The host's own processes are left out.
pub fn sight(survey: &Survey, pods: &[Arc<Pod>]) -> Vec<Sighting> {
    let by_id: HashMap<&str, _> = pods
        .iter()
        .flat_map(|pod| pod.containers.iter().map(move |(id, name)| (&**id, (pod, name))))
        .collect();
    let sighting = |card, process: Process| {
        let read = |file| {
            fs::read(format!("/proc/{}/{file}", process.pid))
                .map(|it| String::from_utf8_lossy(&it).into_owned())
        };
        // The outermost comes first. A container can name the groups below its own as it likes.
        let (pod, container) = *container_ids(&read("cgroup").ok()?).find_map(|id| by_id.get(id))?;
        let pids = namespaced_pids(&read("status").ok()?);
        Some(Sighting { pod_uid: pod.uid.clone(), container: container.clone(), card, process, pids })
    };
    let listed =
        survey.cards.iter().flat_map(|card| card.load.processes.iter().map(|process| (card.uuid, *process)));
    listed.filter_map(|(card, process)| sighting(card, process)).collect()
}

/// Runtimes and cgroup drivers differ in all but the 64 digits.
fn container_ids(cgroups: &str) -> impl Iterator<Item = &str> {
    cgroups.split(|c: char| !c.is_ascii_hexdigit()).filter(|word| word.len() == 64)
}

fn namespaced_pids(status: &str) -> Vec<u32> {
    let line = status.lines().find_map(|line| line.strip_prefix("NSpid:")).unwrap_or_default();
    line.split_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_is_found_under_every_runtime() {
        let id = "0123456789abcdef".repeat(4);
        for cgroup in [
            format!("0::/../../kubepods-pod1a2b_3c.slice/cri-containerd-{id}.scope\n"),
            format!("0::/kubepods.slice/kubepods-pod1a2b_3c.slice/crio-{id}.scope/container\n"),
            format!("4:memory:/kubepods/burstable/pod1a2b-3c/{id}\n"),
        ] {
            assert_eq!(Vec::from_iter(container_ids(&cgroup)), [&id]);
        }
        assert_eq!(namespaced_pids("Name:\tx\nNSpid:\t4711\t7\nNSsid:\t1\n"), [4711, 7]);
    }
}
