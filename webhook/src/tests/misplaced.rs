//! Tests of HAMi's, Volcano's and KAI's keys when they are misspelt or in the wrong place.

use serde_json::{Value, json};

use super::fixtures::*;

/// Returns the warnings for a new object, which must be allowed.
fn warnings(kind: &str, object: Value) -> String {
    let response = respond("--compatibility", create_request(kind, object));
    assert_eq!(response["allowed"], true, "{response}");
    items(&response["warnings"]).iter().filter_map(Value::as_str).collect()
}

fn pod_having(place: &str, key: &str) -> Value {
    let mut pod = with_limits(json!({}), json!({}));
    match place {
        "limits" => pod["spec"]["containers"][0]["resources"]["limits"][key] = "1".into(),
        _ => pod["metadata"][place][key] = "1".into(),
    }
    pod
}

#[test]
fn a_pod_is_told_where_a_key_belongs_and_how_it_is_spelt() {
    for (place, key, part) in [
        ("labels", "gpu-fraction", "write it in the pod's annotations"),
        ("labels", "nvidia.com/use-gputype", "write it in the pod's annotations"),
        ("annotations", "nvidia.com/gpumem", "write it under a container's resources.limits"),
        ("annotations", "volcano.sh/vgpu-cores", "write it under a container's resources.limits"),
        ("annotations", "hami.io/webhook", "write it in the pod's labels"),
        ("annotations", "gpu_fraction", "\"gpu-fraction\""),
        ("annotations", "gpu-fracton", "\"gpu-fraction\""),
        ("annotations", "kai.scheduler/gpu-fraction", "\"gpu-fraction\""),
        ("annotations", "nvidia.com/nouse-gputypes", "\"nvidia.com/nouse-gputype\""),
        ("annotations", "nvidia.com/use-gpu-type", "\"nvidia.com/use-gputype\""),
        ("annotations", "nvidia.com/use-gputype", "the pod asks for no share"),
        ("limits", "nvidia.com/gpumemory", "\"nvidia.com/gpumem\""),
        ("limits", "nvidia.com/gpu-cores", "\"nvidia.com/gpucores\""),
        ("limits", "nvidia.io/gpumem", "\"nvidia.com/gpumem\""),
        ("limits", "hami.io/gpumem", "\"nvidia.com/gpumem\""),
        ("limits", "volcano.sh/gpu-memory", "\"volcano.sh/vgpu-memory\""),
    ] {
        let warnings = warnings("Pod", pod_having(place, key));
        assert!(warnings.contains(key) && warnings.contains(part), "{place} {key}: {warnings}");
    }
}

#[test]
fn other_programs_keys_get_no_warning() {
    for (place, key) in [
        ("labels", "nvidia.com/gpu"),
        ("labels", "nvidia.com/gpu.memory"),
        ("labels", "gpu"),
        ("labels", "hami.io/webhook"),
        ("annotations", "example.com/priority"),
        ("limits", "nvidia.com/gpu.shared"),
        ("limits", "amd.com/gpu"),
        ("limits", "aliyun.com/gpu-mem"),
    ] {
        assert_eq!(warnings("Pod", pod_having(place, key)), "", "{key}");
    }
    let off = respond("", create_request("Pod", pod_having("labels", "gpu-fraction")));
    assert_eq!(off["warnings"], Value::Null);
}

#[test]
fn a_request_that_differs_from_its_limit_gets_a_warning() {
    let with_request = |amount| {
        let mut pod = with_limits(json!({}), json!({ "nvidia.com/gpumem": "2k" }));
        pod["spec"]["containers"][0]["resources"]["requests"] = json!({ "nvidia.com/gpumem": amount });
        warnings("Pod", pod)
    };
    assert!(with_request("1000").contains("only the limit counts"));
    assert_eq!(with_request("2000"), "");
}

#[test]
fn a_workload_or_a_namespace_is_told_that_its_pods_do_not_inherit_a_key() {
    for place in ["annotations", "labels"] {
        for key in ["gpu-fraction", "nvidia.com/gpumem", "nvidia.com/nouse-gputype", "gpu_memory"] {
            let metadata = json!({ place: { key: "1" } });
            let job = json!({ "metadata": metadata, "spec": { "template": annotated(json!({})) } });
            assert!(warnings("Job", job).contains(&format!("{key} has no effect on the Job")), "{key}");
            let namespace = warnings("Namespace", json!({ "metadata": metadata }));
            assert!(namespace.contains(&format!("{key} has no effect on a namespace")), "{key}");
        }
    }
    let template = annotated(json!({ "gpu-fraction": "0.5" }));
    assert_eq!(
        warnings("Job", json!({ "metadata": template["metadata"], "spec": { "template": template } })),
        ""
    );

    let opting_out = |place: &str| {
        warnings("Namespace", json!({ "metadata": { place: { "hami.io/webhook": "ignore" } } }))
    };
    assert!(opting_out("annotations").contains("write the label") && opting_out("labels").is_empty());
}
