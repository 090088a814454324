//! With compatibility on, the chart also sends the webhook the objects that have no share but were written for HAMi,
//! Volcano or KAI. The webhook's own tests cover what it then says.

use cluster_tests::*;
use serde_json::json;

pub fn what_was_written_for_other_systems_reaches_the_webhook(cluster: &Cluster) {
    a_pod_leaves_a_retired_scheduler_and_can_be_applied_again(cluster);
    misplaced_keys_get_warnings(cluster);
    a_quota_on_hamis_memory_is_reported(cluster);
}

fn a_pod_leaves_a_retired_scheduler_and_can_be_applied_again(cluster: &Cluster) {
    let mut plain = pod("plain", json!({}));
    plain["spec"]["schedulerName"] = "volcano".into();
    let mut idle = pod("idle", json!({}));
    idle["spec"]["containers"][0]["resources"]["limits"] =
        json!({ "nvidia.com/gpu": 0, "nvidia.com/gpumem": 4096 });
    let both = list([plain, idle]);
    assert!(cluster.apply(&both).contains("is retired"));
    cluster.apply(&both);
    let [plain, idle] = ["plain", "idle"].map(|name| cluster.placed(name));
    assert_eq!(idle["spec"]["containers"][0]["env"][0]["value"], "void");
    [plain, idle].iter().for_each(|pod| cluster.remove(pod));
}

fn misplaced_keys_get_warnings(cluster: &Cluster) {
    let mut labelled = pod("p", json!({}));
    labelled["metadata"]["labels"]["gpu-fraction"] = "0.5".into();
    let mut misspelt = pod("p", json!({}));
    misspelt["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpumemory"] = 1.into();
    let metadata = json!({ "name": "p", "annotations": { "gpu-memory": "2000" } });
    let mut spec = pod("p", json!({}))["spec"].take();
    spec["restartPolicy"] = "Never".into();
    let job = json!({ "apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": { "template": { "spec": spec } } });
    let namespace = json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": metadata });

    let objects = list([labelled, misspelt, job, namespace]).to_string();
    let (_, warnings) = cluster.plane.kubectl("create --dry-run=server --filename -", &objects).unwrap();
    for part in ["the label gpu-fraction", "did you mean", "no effect on the Job", "no effect on a namespace"]
    {
        assert!(warnings.contains(part), "{part}: {warnings}");
    }
}

fn a_quota_on_hamis_memory_is_reported(cluster: &Cluster) {
    let advice = "add requests.aliquot.dev/memory-mib: 4096";
    let spec = json!({ "hard": { "limits.nvidia.com/gpumem": 4096 } });
    let quota =
        json!({ "apiVersion": "v1", "kind": "ResourceQuota", "metadata": { "name": "old" }, "spec": spec });
    assert!(cluster.apply(quota).contains(advice));
    wait_for_text(advice, || cluster.events("old"));
    let tenant = pod("p", json!({ "memory": "8Gi" })).to_string();
    wait_for_text(advice, || {
        cluster.plane.kubectl("create --dry-run=server --filename -", &tenant).unwrap_or_default().1
    });
    cluster.kubectl("delete resourcequota old").unwrap();
}
