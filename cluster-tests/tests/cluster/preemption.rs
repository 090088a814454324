//! The webhook evicts pods of lower priority to make room on a full card. The test uses the real scheduler, and both
//! replicas of the webhook are running.

use cluster_tests::*;
use serde_json::{Value, json};

use crate::helpers::cards_of;

fn pod_with_priority(name: &str, memory: &str, class: &str) -> Value {
    let mut pod = pod(name, json!({ "memory": memory }));
    pod["metadata"]["labels"]["app"] = name.into();
    pod["spec"]["priorityClassName"] = class.into();
    pod
}

/// Lists the pods that are being deleted.
fn terminating(cluster: &Cluster) -> Vec<String> {
    let pods = cluster.pods().into_iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_string());
    pods.map(|pod| text(&pod["metadata"]["name"]).to_owned()).collect()
}

#[test]
#[ignore = "needs Docker, and the control plane from scripts/install-test-tools"]
fn only_enough_pods_on_one_card_are_evicted_and_only_where_it_helps() {
    let cluster = Cluster::sharing(&[("A", "16512Mi"), ("B", "16512Mi")], json!({}));
    for (name, value, policy) in [
        ("low", 1, "PreemptLowerPriority"),
        ("middle", 2, "PreemptLowerPriority"),
        ("high", 9, "PreemptLowerPriority"),
        ("polite", 9, "Never"),
    ] {
        let class = json!({
            "apiVersion": "scheduling.k8s.io/v1",
            "kind": "PriorityClass",
            "metadata": { "name": name },
            "value": value,
            "preemptionPolicy": policy,
        });
        cluster.apply(class);
    }
    let mut occupants = [
        ("a1", "4Gi", "low"),
        ("a2", "4Gi", "low"),
        ("a3", "8Gi", "middle"),
        ("b-kueue", "8Gi", "low"),
        ("b-guarded", "8Gi", "low"),
    ]
    .map(|(name, memory, class)| pod_with_priority(name, memory, class));
    occupants[3]["metadata"]["labels"]["kueue.x-k8s.io/managed"] = "true".into();
    for pod in &mut occupants {
        pod["metadata"]["annotations"]["aliquot.dev/card-model"] = text(&pod["metadata"]["name"])[..1].into();
    }
    cluster.apply(list(occupants));
    let _running = ["a1", "a2", "b-guarded"].map(|name| cluster.run_pod(name));
    cluster.kubectl("create poddisruptionbudget guard --selector app=b-guarded --min-available 1").unwrap();
    ["a3", "b-kueue"].into_iter().for_each(|name| _ = cluster.placed(name));

    // None of these may cause an eviction: the first never preempts, the second has no higher priority, the third
    // would not fit anyway, and the fourth needs a card whose pods are protected.
    let mut pending = [("polite", "polite"), ("equal", "low"), ("no-cpu", "high"), ("wants-b", "high")]
        .map(|(name, class)| pod_with_priority(name, "8Gi", class));
    pending[2]["spec"]["containers"][0]["resources"]["requests"]["cpu"] = 999.into();
    pending[3]["metadata"]["annotations"]["aliquot.dev/card-model"] = "B".into();
    cluster.apply(list(pending));
    wait_for_text("could not run on any node", || cluster.events("no-cpu"));
    wait_for_text("disruption budgets protect", || cluster.events("wants-b"));
    cluster.unschedulable("polite");
    // Give the controller time to evict a pod, if it wrongly would.
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert_eq!(terminating(&cluster), [""; 0]);
    cluster.remove(&cluster.pod("polite"));

    cluster.apply(pod_with_priority("urgent", "8Gi", "high"));
    wait_for_text("Preempting: evicted team/a", || cluster.events("urgent"));
    assert_eq!(terminating(&cluster), ["a1", "a2"]);
    assert!(cluster.events("a1").contains("for team/urgent, which has priority 9"));

    // While the second victim is still terminating, a new pod must not take the room that the first one left.
    let card = cards_of(&cluster, "a1");
    cluster.remove(&cluster.pod("a1"));
    cluster.apply(pod_with_priority("replacement", "4Gi", "low"));
    wait_for_text("cannot allocate all claims", || cluster.unschedulable("replacement"));
    cluster.remove(&cluster.pod("a2"));
    assert_eq!(cards_of(&cluster, "urgent"), card);
    assert_eq!((terminating(&cluster).len(), cluster.events("urgent").matches("Preempting").count()), (0, 1));
}
