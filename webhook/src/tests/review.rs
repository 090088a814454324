//! Tests of whole reviews, and of objects that have fields which this build of the webhook cannot read.

use serde_json::{Value, json};

use super::fixtures::*;
use crate::server::review::decode;

/// These flags turn on every edit that needs no knowledge of the cluster's cards.
const MODES: [&str; 2] = ["--strict --compatibility", "--mode=dra --strict --compatibility"];

fn allowed_unchanged() -> Value {
    json!({ "uid": "7", "allowed": true, "status": {} })
}

/// Returns a pod as a newer Kubernetes might send it. The fields named `future` are unknown to the types, and
/// `creationTimestamp`, `hostUsers`, `ports` and `status` have values that the types cannot hold.
fn pod_from_the_future(annotations: Value) -> Value {
    let mut pod = pod_with(
        annotations,
        json!({
            "future": [1],
            "hostUsers": "Auto",
            "initContainers": [{ "name": "fetch", "future": 2 }],
            "containers": [{
                "name": "trainer",
                "ports": [{ "containerPort": "80-90" }],
                "env": [{ "name": "A", "valueFrom": { "future": 3 } }],
                "resources": { "future": 4 },
                "volumeMounts": [{ "name": "data", "mountPath": "/data", "future": 5 }],
            }],
            "volumes": [{ "name": "data", "future": 6 }],
        }),
    );
    pod["metadata"]["future"] = 7.into();
    pod["metadata"]["creationTimestamp"] = "soon".into();
    pod["status"] = "Pending".into();
    pod
}

/// Returns the JSON Pointer of every value inside `root`.
fn pointers(root: &Value) -> Vec<String> {
    let mut all = Vec::new();
    let mut unvisited = vec![String::new()];
    while let Some(pointer) = unvisited.pop() {
        let value = root.pointer(&pointer).unwrap();
        unvisited.extend(keys(value).map(|key| format!("{pointer}/{}", key.replace('/', "~1"))));
        unvisited.extend((0..items(value).len()).map(|index| format!("{pointer}/{index}")));
        all.push(pointer);
    }
    all
}

/// Returns copies of a pod in which one value has been replaced by one of another type, each with its
/// pointer.
fn damaged_copies(pod: &Value) -> Vec<(String, Value)> {
    let mut copies = Vec::new();
    for pointer in pointers(pod) {
        for wrong in [json!(null), json!(7), json!("x"), json!([7]), json!({})] {
            let mut copy = pod.clone();
            *copy.pointer_mut(&pointer).unwrap() = wrong;
            copies.push((pointer.clone(), copy));
        }
    }
    copies
}

#[test]
fn a_pod_that_asks_for_no_share_is_untouched() {
    let whole_card = with_limits(json!({ "team": "a" }), json!({ "nvidia.com/gpu": "1" }));
    assert_eq!(respond("", create_request("Pod", whole_card)), allowed_unchanged());
}

#[test]
fn a_pod_that_asks_for_no_share_is_untouched_even_if_the_types_cannot_read_it() {
    let pod = pod_from_the_future(json!({ "team": "a" }));
    for flags in MODES {
        assert_eq!(respond(flags, create_request("Pod", pod.clone())), allowed_unchanged());
        for (pointer, damaged) in damaged_copies(&pod) {
            assert_eq!(respond(flags, update_request("", &pod, &damaged)), allowed_unchanged(), "{pointer}");
            assert_eq!(respond(flags, create_request("Pod", damaged)), allowed_unchanged(), "{pointer}");
        }
    }
}

#[test]
fn the_patch_gives_the_admitted_pod_and_keeps_unknown_and_unreadable_fields() {
    for flags in MODES {
        let pod = pod_from_the_future(json!({ "aliquot.dev/memory": "1Gi" }));
        let mut stored = apply_response(pod.clone(), &respond(flags, create_request("Pod", pod.clone())));
        assert_eq!(stored, TestCluster::without_nodes(flags).admit(pod.clone()).unwrap().pod);
        assert_eq!(policies(&stored), ["trainer 1Gi -"]);

        stored["spec"]["initContainers"]
            .as_array_mut()
            .unwrap()
            .retain(|init| init["name"] != "aliquot-install");
        for pointer in pointers(&pod) {
            let original = pod.pointer(&pointer).unwrap();
            if !original.is_object() && !original.is_array() {
                assert_eq!(stored.pointer(&pointer), Some(original), "{flags}: {pointer}");
            }
        }
    }
}

#[test]
fn a_resize_changes_only_the_policy_of_a_pod_with_unknown_fields() {
    let pod = pod_from_the_future(json!({ "aliquot.dev/memory": "2Gi" }));
    let old = TestCluster::without_nodes("").admit(pod).unwrap().pod;
    let mut new = old.clone();
    new["metadata"]["annotations"]["aliquot.dev/memory"] = "1Gi".into();

    let stored = apply_response(new.clone(), &respond("", update_request("", &old, &new)));

    assert_eq!(policies(&stored), ["trainer 1Gi -"]);
    let policy = "policy.aliquot.dev/trainer";
    new["metadata"]["annotations"][policy] = stored["metadata"]["annotations"][policy].clone();
    assert_eq!(stored, new);
}

#[test]
fn no_shape_of_pod_makes_the_webhook_panic() {
    let annotations = json!({ "aliquot.dev/cores": "30", "gpu-fraction": "0.5" });
    let common = "--write-resources --strict --compatibility --expected-card=L4=20Gi";
    for flags in [format!("{common} --mode=dra --runtime-class=r --retired-scheduler="), common.into()] {
        let pod = with_limits(annotations.clone(), json!({ "nvidia.com/gpu": "1" }));
        let admitted = TestCluster::new(&flags).admit(pod).unwrap().pod;
        for (pointer, damaged) in damaged_copies(&admitted) {
            for request in [update_request("", &admitted, &damaged), create_request("Pod", damaged)] {
                let response = respond(&flags, request);
                let has_reason = response["status"]["message"].is_string();
                assert_eq!(response["allowed"], !has_reason, "{pointer}: {response}");
            }
        }
    }
}

#[test]
fn a_refusal_has_the_status_bad_request() {
    let response = respond("", create_request("Pod", annotated(json!({ "aliquot.dev/cores": "0" }))));
    assert_eq!(response["allowed"], false);
    assert_eq!(
        (&response["status"]["code"], &response["status"]["reason"]),
        (&json!(400), &json!("BadRequest"))
    );
}

#[test]
fn a_review_needs_only_a_uid_an_operation_and_an_object() {
    let pod = annotated(json!({ "aliquot.dev/memory": "1Gi" }));
    let response = respond("", json!({ "uid": "7", "operation": "CREATE", "object": pod }));
    assert_eq!(policies(&apply_response(pod, &response)), ["trainer 1Gi -"]);
}

#[test]
fn a_body_that_is_not_a_review_is_rejected() {
    let no_uid = r#"{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","request":{}}"#;
    for body in ["", "{\"request\":", "{}", "[]", no_uid] {
        assert!(decode(body.as_bytes()).is_err(), "{body}");
    }
}

#[test]
fn a_workload_gets_warnings_for_its_pods_and_is_never_refused() {
    let warnings = |kind, workload: Value| {
        let response = respond(DRA, create_request(kind, workload));
        assert_eq!(response["allowed"], true);
        response["warnings"][0].as_str().unwrap_or_default().to_owned()
    };
    let template = annotated(json!({ "aliquot.dev/memory": "4096" }));
    let job = json!({ "spec": { "template": template } });
    for kind in ["Deployment", "StatefulSet", "DaemonSet", "Job"] {
        assert!(warnings(kind, job.clone()).contains("\"4096Mi\""), "{kind}");
    }
    assert!(warnings("CronJob", json!({ "spec": { "jobTemplate": job } })).contains("\"4096Mi\""));

    let misplaced = json!({ "metadata": template["metadata"], "spec": { "template": annotated(json!({})) } });
    assert!(warnings("Job", misplaced).contains("no effect on the Job; put it on the pod template"));
}
