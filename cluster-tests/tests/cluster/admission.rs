//! The webhook in attach mode, on the oldest supported Kubernetes and under the `restricted` pod security standard.

use cluster_tests::*;
use serde_json::{Value, json};

use crate::helpers::{admit, quota_used, set_quota};

#[test]
#[ignore = "needs Docker, and the control plane from scripts/install-test-tools"]
fn attach_mode_admits_pods_on_the_oldest_kubernetes() {
    let mut cluster = Cluster::start(Kubernetes::Oldest, json!({ "compatibility": { "enabled": true } }));
    a_bad_value_is_refused_with_its_field_and_a_suggestion(&cluster);
    a_pod_keeps_its_qos_class_and_is_the_same_when_admitted_again(&cluster);
    a_quota_counts_cpu_as_before_and_each_share_once(&cluster);
    crate::moving_in::what_was_written_for_other_systems_reaches_the_webhook(&cluster);
    a_pod_past_the_webhooks_limits_is_told_so(&cluster);
    crate::guards::a_running_pod_cannot_bypass_its_share(&cluster, "small");
    crate::availability::other_pods_do_not_depend_on_the_webhook(&mut cluster, "small");
}

fn a_pod_keeps_its_qos_class_and_is_the_same_when_admitted_again(cluster: &Cluster) {
    let first = |file| cluster.create("--dry-run=client", example(file)).unwrap().remove(0);
    let best_effort = pod("p", json!({ "memory": "8 GiB" }));
    for (pod, class) in [
        (first("two-pods.yaml"), "Guaranteed"),
        (best_effort, "BestEffort"),
        (first("sidecar.yaml"), "Burstable"),
    ] {
        let once = admit(cluster, &pod).unwrap();
        let twice = admit(cluster, &once).unwrap();
        assert_eq!(once["status"]["qosClass"], class);
        assert_eq!(once["spec"]["initContainers"][0]["name"], "aliquot-install");
        assert_eq!(
            (&once["spec"], &once["metadata"]["annotations"]),
            (&twice["spec"], &twice["metadata"]["annotations"])
        );
    }
}

fn a_pod_past_the_webhooks_limits_is_told_so(cluster: &Cluster) {
    let mut pod = pod("p", json!({ "memory": "1Gi" }));
    pod["spec"]["containers"][0]["args"] = vec![""; 300_000].into();
    let message = cluster.plane.call("POST", "/api/v1/namespaces/team/pods?dryRun=All", &pod).unwrap_err();
    assert!(message.contains("make the pod smaller"), "{message}");
}

fn a_quota_counts_cpu_as_before_and_each_share_once(cluster: &Cluster) {
    set_quota(
        cluster,
        json!({ "limits.cpu": "1", "requests.aliquot.dev/memory-mib": "99999", "requests.aliquot.dev/cores": "100" }),
    );
    // These two use the quota to the last millicore, so a third is refused.
    cluster.apply(example("two-pods.yaml"));
    assert!(cluster.create("", example("sidecar.yaml")).unwrap_err().contains("exceeded quota"));
    let used = json!({
        "limits.cpu": "1",
        "requests.aliquot.dev/memory-mib": (4064 + 8192).to_string(),
        "requests.aliquot.dev/cores": "90",
    });
    assert_eq!(quota_used(cluster), used);
    cluster.placed("large");
    cluster.kubectl("delete resourcequota quota").unwrap();
}

fn a_bad_value_is_refused_with_its_field_and_a_suggestion(cluster: &Cluster) {
    let asking = |key: &str, value| admit(cluster, &pod("p", json!({ key: value })));
    for (key, value, suggestion) in [
        ("aliquot.dev/memory", "16384", "16384Mi"),
        ("aliquot.dev/memory", "20k", "20000Mi"),
        ("aliquot.dev/memory", "500m", "500Mi"),
        ("aliquot.dev/memory", "0", "8Gi"),
        ("aliquot.dev/memory", "-1", "8Gi"),
        ("aliquot.dev/memory", "1e30", "8Gi"),
        ("aliquot.dev/cores", "0.3", "30"),
        ("aliquot.dev/memory", "mian=1Gi", "main=1Gi"),
    ] {
        let message = asking(key, value).unwrap_err();
        assert!(
            message.contains(&format!("{key}: {value:?}"))
                && message.contains(&format!("write {suggestion:?}")),
            "{message}"
        );
    }
    let mib =
        |pod: Value| pod["spec"]["containers"][0]["resources"]["limits"]["aliquot.dev/memory-mib"].clone();
    let read = ["16Gi", "16.0Gi", "16384Mi", "16G"].map(|size| mib(asking("memory", size).unwrap()));
    assert_eq!(read, ["16384", "16384", "16384", "15258"]);
    assert!(asking("aliquot.dev/card-modle", "A10").unwrap_err().contains("\"aliquot.dev/card-model\""));

    let with_limit = |key: &str, amount: Value| {
        let mut pod = pod("p", json!({}));
        pod["spec"]["containers"][0]["resources"]["limits"][key] = amount;
        admit(cluster, &pod)
    };
    assert!(with_limit("aliquot.dev/memory-mib", "8Gi".into()).unwrap_err().contains("write \"8192\""));
    for key in ["aliquot.dev/memory-mib", "nvidia.com/gpumem", "volcano.sh/vgpu-memory"] {
        let annotations = &with_limit(key, 8000.into()).unwrap()["metadata"]["annotations"];
        assert_eq!(annotations["policy.aliquot.dev/main"], r#"{"version":1,"memory":"8000Mi"}"#);
    }
}
