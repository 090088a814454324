//! Finds the container of each process that the driver lists, for the `watchdog`. It reads `/proc`, so the
//! agent must run in the host's PID namespace.

use std::collections::HashMap;
use std::fs;
use std::sync::Arc;

use aliquot_share::Uuid;

use crate::inventory::{CardProcess, Inventory, PodInfo};

/// Describes a container's process on one card.
pub struct ContainerProcess {
    pub pod_uid: String,
    pub container: String,
    pub card: Uuid,
    pub usage: CardProcess,
    /// The process has one PID in each namespace that it is in. Its ledger lists it under one of them.
    pub pids: Vec<u32>,
}

/// Returns the processes on the cards that belong to one of `pods`. The host's own processes are left out.
pub fn in_containers(inventory: &Inventory, pods: &[Arc<PodInfo>]) -> Vec<ContainerProcess> {
    let containers_by_id: HashMap<&str, _> = pods
        .iter()
        .flat_map(|pod| pod.container_names.iter().map(move |(id, name)| (id.as_str(), (pod, name))))
        .collect();
    let locate = |card: Uuid, usage: CardProcess| {
        let cgroups = read_proc_file(usage.pid, "cgroup")?;
        // Take the outermost match. A container can create cgroups below its own, and name one
        // after a neighbour.
        let (pod, container) = *container_ids(&cgroups).find_map(|id| containers_by_id.get(id))?;
        let pids = namespaced_pids(&read_proc_file(usage.pid, "status")?);
        Some(ContainerProcess { pod_uid: pod.uid.clone(), container: container.clone(), card, usage, pids })
    };
    let cards = inventory.cards.iter();
    cards.flat_map(|card| card.load.processes.iter().filter_map(|usage| locate(card.uuid, *usage))).collect()
}

/// Returns a process's command name. The process chooses it, so control characters are replaced.
pub fn command(pid: u32) -> Option<String> {
    Some(read_proc_file(pid, "comm")?.trim_end().replace(char::is_control, "?"))
}

/// Returns a file's text, or `None` if the process has exited. A process chooses its own name, so the text need
/// not be valid UTF-8.
fn read_proc_file(pid: u32, name: &str) -> Option<String> {
    let bytes = fs::read(format!("/proc/{pid}/{name}")).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// Returns the container IDs in a process's cgroup paths. Runtimes and cgroup drivers format the paths
/// differently, but every format contains the ID's 64 hexadecimal digits.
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
    fn a_containers_id_is_found_under_every_runtime() {
        let id = "0123456789abcdef".repeat(4);
        for cgroup in [
            format!("0::/../../kubepods-pod1a2b_3c.slice/cri-containerd-{id}.scope\n"),
            format!("0::/kubepods.slice/kubepods-pod1a2b_3c.slice/crio-{id}.scope/container\n"),
            format!("4:memory:/kubepods/burstable/pod1a2b-3c/{id}\n"),
        ] {
            assert_eq!(container_ids(&cgroup).collect::<Vec<_>>(), [&id]);
        }
    }

    #[test]
    fn a_process_has_a_pid_in_each_of_its_namespaces() {
        assert_eq!(namespaced_pids("Name:\tx\nNSpid:\t4711\t7\nNSsid:\t1\n"), [4711, 7]);
    }
}
