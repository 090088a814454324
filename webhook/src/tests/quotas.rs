//! Tests of quotas that count resources which the webhook replaces.

use std::sync::Arc;

use aliquot_cluster::view::View;
use serde_json::{Value, from_value, json};

use super::fixtures::*;
use crate::parse::Quota;

const FLAGS: &str = "--mode=dra --write-resources --compatibility --hami-memory-factor=2";

fn quota(hard: Value) -> Value {
    json!({ "metadata": { "name": "cards" }, "spec": { "hard": hard } })
}

#[test]
fn a_quota_that_would_limit_nothing_is_told_what_to_add() {
    for (flags, key, advice) in [
        (FLAGS, "limits.nvidia.com/gpumem", Some("requests.aliquot.dev/memory-mib: 8000")),
        (FLAGS, "requests.nvidia.com/gpucores", Some("requests.aliquot.dev/cores: 4000")),
        (FLAGS, "requests.nvidia.com/gpumem-percentage", Some("requests.aliquot.dev/memory-mib")),
        (FLAGS, "requests.volcano.sh/vgpu-number", Some("requests.aliquot.dev/gpu: 4000")),
        (DRA, "requests.nvidia.com/gpu", Some("requests.aliquot.dev/gpu: 4000")),
        ("", "limits.aliquot.dev/cores", Some("requests.aliquot.dev/cores: 4000")),
        (FLAGS, "requests.aliquot.dev/memory", Some("requests.aliquot.dev/memory-mib")),
        (FLAGS, "limits.nvidia.com/gpumemory", Some("requests.aliquot.dev/memory-mib")),
        ("--compatibility", "requests.nvidia.com/gpu", None),
        (DRA, "limits.nvidia.com/gpumem", None),
        (FLAGS, "requests.aliquot.dev/cores", None),
    ] {
        let response = respond(flags, create_request("ResourceQuota", quota(json!({ key: "4k" }))));
        let expected =
            advice.map(|it| format!("the quota \"cards\" on {key} limits no pod with a share; add {it}"));
        assert_eq!((&response["allowed"], &response["warnings"][0]), (&json!(true), &json!(expected)));
    }
}

#[test]
fn a_pod_is_warned_of_such_a_quota_until_its_namespace_has_the_replacement() {
    let read = |hard| Arc::new(Quota::of(from_value(quota(hard)).unwrap()).unwrap());
    let pod = with_limits(json!({}), json!({ "nvidia.com/gpumem": "4096" }));
    let mut cluster = TestCluster::new(FLAGS);
    cluster.quotas.push(read(json!({ "limits.nvidia.com/gpumem": "2048" })));
    assert!(cluster.admit(pod.clone()).unwrap().warnings[0].contains("limits no pod with a share"));

    let replacement = read(json!({ "requests.aliquot.dev/memory-mib": "4096" }));
    let scopes = (Some(vec!["Terminating".into()]), None);
    cluster.quotas.push(Arc::new(Quota { scopes, ..(*replacement).clone() }));
    assert_eq!(cluster.admit(pod.clone()).unwrap().warnings.len(), 1);

    cluster.quotas.push(replacement);
    assert_eq!(cluster.admit(pod.clone()).unwrap().warnings, [""; 0]);

    let mut uncharged = TestCluster::new("--mode=dra --compatibility");
    uncharged.quotas = cluster.quotas;
    assert!(uncharged.admit(pod).unwrap().warnings.concat().contains("writeResources"));
}
