//! Tests of a namespace's rule for high priority, and of the cluster's default.

use aliquot_cluster::names::BOOKING;
use serde_json::{Value, json};

use super::fixtures::*;
use crate::parse::keys;

const ALLOW: &str = "aliquot.dev/allow-high-priority";
const FORBID: &str = "--forbid-high-priority";

fn cluster(flags: &str, namespace_annotations: Value) -> TestCluster {
    TestCluster::new(&format!("--compatibility {flags}")).in_namespace(namespace_annotations, json!({}))
}

fn with_priority(value: &str) -> Value {
    annotated(json!({ keys::MEMORY: "trainer=1Gi,server=1Gi", keys::PRIORITY: value }))
}

#[test]
fn a_namespace_overrides_the_clusters_default_for_high_priority() {
    for (flag, annotations, is_allowed) in [
        ("", json!({}), true),
        ("", json!({ ALLOW: "false" }), false),
        ("", json!({ ALLOW: " No" }), false),
        (FORBID, json!({}), false),
        (FORBID, json!({ ALLOW: "true" }), true),
    ] {
        let cluster = cluster(&format!("{DRA} {flag}"), annotations.clone());
        assert_eq!(cluster.admit(with_priority("high")).is_ok(), is_allowed, "{flag} {annotations}");
        let lowered = cluster.admit(with_priority("trainer=low,server=normal")).unwrap();
        assert_eq!(policies(&lowered.pod), ["trainer 1Gi - low", "server 1Gi -"]);
        assert_eq!(cluster.namespace.validate().unwrap(), [""; 0]);
    }
}

#[test]
fn every_way_to_ask_for_a_forbidden_priority_is_refused_with_the_field_and_the_remedy() {
    let init_container = pod_with(
        json!({ keys::MEMORY: "warm=1Gi", keys::PRIORITY: "warm=high" }),
        json!({ "initContainers": [{ "name": "warm" }], "containers": [{ "name": "server" }] }),
    );
    let mut variable = with_priority("low");
    variable["spec"]["containers"][1]["env"] = json!([{ "name": "CUDA_TASK_PRIORITY", "value": " 0" }]);
    let hami = with_limits(json!({}), json!({ "nvidia.com/gpumem": "1000", "nvidia.com/priority": "0" }));
    let copy = cluster(DRA, json!({})).admit(with_priority("high")).unwrap().pod;
    let annotation = "the annotation aliquot.dev/compute-priority";

    for (pod, container, field) in [
        (with_priority(" High"), "trainer", annotation),
        (with_priority("trainer=low, server: HIGH"), "server", annotation),
        (init_container, "warm", annotation),
        (copy, "trainer", annotation),
        (hami, "trainer", "the resource nvidia.com/priority"),
        (variable, "server", "the variable CUDA_TASK_PRIORITY"),
    ] {
        for mode in [DRA, "--mode=attach"] {
            let message = cluster(mode, json!({ ALLOW: "false" })).refusal(pod.clone());
            let cause =
                format!("{container:?} asks for high priority through {field}, but namespace \"team\"");
            assert!(message.contains(&cause) && message.ends_with(&format!("{ALLOW}=true")), "{message}");
        }
    }
}

#[test]
fn a_forged_booking_or_policy_gives_no_high_priority() {
    let strict = cluster(&format!("{DRA} {FORBID}"), json!({}));
    let high = cluster(DRA, json!({})).admit(with_priority("high")).unwrap().pod;
    let honest = strict.admit(with_priority("normal")).unwrap();

    for key in [BOOKING, "policy.aliquot.dev/server"] {
        let mut forged = honest.pod.clone();
        forged["metadata"]["annotations"][key] = high["metadata"]["annotations"][key].clone();
        let created = strict.admit(forged.clone()).unwrap();
        assert_eq!((&created.pod, &created.template), (&honest.pod, &honest.template));

        // A resize may rewrite these two annotations, so a forgery must not get through beside one.
        forged["metadata"]["annotations"][keys::BURST] = "true".into();
        assert!(strict.update(&honest.pod, forged).unwrap_err().contains("only aliquot writes"), "{key}");
    }
}

#[test]
fn a_pod_that_was_admitted_with_high_priority_keeps_it_through_a_resize() {
    let old = cluster(DRA, json!({})).admit(with_priority("server=high")).unwrap().pod;
    let mut new = old.clone();
    new["metadata"]["annotations"][keys::MEMORY] = "512Mi".into();
    let resized = cluster(DRA, json!({ ALLOW: "false" })).update(&old, new).unwrap();
    assert_eq!(policies(&resized), ["trainer 512Mi -", "server 512Mi - high"]);
}

#[test]
fn a_workload_is_warned_that_its_pods_ask_for_a_forbidden_priority() {
    let job = json!({ "spec": { "template": with_priority("high") } });
    let warnings = respond(&format!("{DRA} {FORBID}"), create_request("Job", job))["warnings"].to_string();
    assert!(warnings.contains("pods will be refused") && warnings.contains(ALLOW), "{warnings}");
}

#[test]
fn a_rule_that_cannot_be_read_is_refused_and_allows_no_high_priority() {
    let cluster = cluster(DRA, json!({ ALLOW: "never" }));
    let messages =
        [cluster.namespace.validate().unwrap_err().to_string(), cluster.refusal(with_priority("high"))];
    for message in messages {
        assert!(message.contains(ALLOW) && message.contains("neither true nor false"), "{message}");
    }
}
