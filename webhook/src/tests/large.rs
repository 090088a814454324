//! Tests of pods that are large in some way, and of text that is not fit to print.

use serde_json::{Value, json};

use super::fixtures::*;
use crate::server::review::decode;

const FLAGS: [&str; 2] = ["--strict --compatibility", "--mode=dra --strict --compatibility"];

/// Returns the nanoseconds for which this thread has had a CPU, which a busy machine does not inflate.
fn cpu_time() -> u64 {
    // The kernel brings the figure up to date when the thread sleeps.
    std::thread::sleep(std::time::Duration::from_millis(1));
    std::fs::read_to_string("/proc/thread-self/schedstat")
        .unwrap()
        .split(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

/// Returns a pod with a share, and with `count` items in the list at `pointer`. Each has `fields` and its own name.
fn pod_with_many(pointer: &str, fields: &Value, count: usize) -> Value {
    let main = json!({ "name": "main", "env": [], "volumeMounts": [] });
    let spec = json!({
        "containers": [main], "initContainers": [], "ephemeralContainers": [], "volumes": [], "resourceClaims": [],
    });
    let mut pod = pod_with(json!({ "aliquot.dev/memory": "main=1Gi" }), spec);
    for name in (0..count).map(|index| format!("n{index}")) {
        match pod.pointer_mut(pointer).unwrap() {
            Value::Array(list) => {
                list.push(fields.clone());
                list.last_mut().unwrap()["name"] = name.into();
            }
            map => map[format!("gpu-{name}")] = "1".into(),
        }
    }
    pod
}

#[test]
fn the_time_for_a_review_is_linear_in_every_part_of_a_pod() {
    let no_cards = json!({ "resources": { "limits": { "nvidia.com/gpu": "0", "nvidia.com/gpumem": "1" } } });
    for (pointer, fields) in [
        ("/spec/containers", json!({})),
        ("/spec/containers", no_cards),
        ("/spec/initContainers", json!({})),
        ("/spec/ephemeralContainers", json!({})),
        ("/spec/volumes", json!({})),
        ("/spec/resourceClaims", json!({})),
        ("/spec/containers/0/env", json!({})),
        ("/spec/containers/0/volumeMounts", json!({ "mountPath": "/data" })),
        ("/metadata/annotations", json!({})),
    ] {
        for flags in FLAGS {
            let [small, large] = [200, 1600].map(|count| {
                let pod = pod_with_many(pointer, &fields, count);
                let request = if pointer.contains("ephemeral") {
                    let mut running = pod.clone();
                    running["metadata"]["annotations"]["policy.aliquot.dev/main"] = "{}".into();
                    update_request("ephemeralcontainers", &running, &running)
                } else {
                    create_request("Pod", pod)
                };
                let before = cpu_time();
                assert_eq!(respond(flags, request)["allowed"], true);
                cpu_time() - before
            });
            assert!(large < 20 * small, "eight times the {pointer} took {large} ns, against {small} ns");
        }
    }
}

#[test]
fn a_pod_with_too_many_tenants_is_refused() {
    for key in ["aliquot.dev/memory-mib", "nvidia.com/gpumem"] {
        let [most, over] = [127, 129].map(|count| {
            let pod =
                pod_with_many("/spec/containers", &json!({ "resources": { "limits": { key: "9" } } }), count);
            respond(FLAGS[0], create_request("Pod", pod))
        });
        assert_eq!(most["allowed"], true);
        assert_eq!(over["status"]["message"], "a pod can have shares for at most 128 containers");
    }
}

#[test]
fn only_the_parts_of_a_review_that_are_read_count_against_its_limits() {
    let with = |part: &str, key: &str, list: &Value| {
        let mut pod = annotated(json!({}));
        pod[part][key] = list.clone();
        let review = json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": create_request("Pod", pod) });
        decode(review.to_string().as_bytes()).map(drop).map_err(|rejection| rejection.to_string())
    };
    for list in [json!(vec![json!({}); 40_000]), json!(vec![0; 300_000])] {
        assert!(
            with("spec", "volumes", &list)
                .unwrap_err()
                .contains("at most 40000 JSON objects and 300000 values")
        );
        assert_eq!(with("metadata", "managedFields", &list), Ok(()));
    }
}

#[test]
fn an_answer_has_few_warnings_and_no_control_characters() {
    let mut pod = pod_with_many(
        "/spec/containers",
        &json!({ "resources": { "limits": { "nvidia.com/gpu": "1" } } }),
        99,
    );
    pod["metadata"]["annotations"]["hami.io/x"] = "\u{1b}[2J\n".into();
    let response = respond(FLAGS[0], create_request("Pod", pod));
    assert_eq!(items(&response["warnings"]).len(), 32);
    assert!(
        response["warnings"][0].as_str().unwrap().starts_with(r"hami.io/x: \u{1b}[2J\n has"),
        "{response}"
    );

    let both = annotated(json!({ "gpu-fraction": "a\rb", "gpu-memory": "1" }));
    let message = respond(FLAGS[0], create_request("Pod", both))["status"]["message"].take();
    assert!(message.as_str().unwrap().contains(r"a\rb"), "{message}");
}
