//! Builds the objects that tests apply, and reads them from `examples/`.

use ld_preload_tests::repository;
use serde_json::{Value, json};

use crate::images::workload_image;

/// Returns a manifest from `examples/`, with the tests' image in place of `your-cuda-image`.
pub fn example(file: &str) -> String {
    let manifest = std::fs::read_to_string(repository().join("examples").join(file)).unwrap();
    manifest.replace("your-cuda-image", workload_image())
}

/// Returns the objects in a file from `examples/`.
pub fn example_objects(file: &str) -> Vec<Value> {
    yaml_objects(&example(file))
}

/// Returns the objects in a YAML text that may have several documents.
pub fn yaml_objects(text: &str) -> Vec<Value> {
    text.split("\n---\n")
        .map(|document| serde_saphyr::from_str(document).unwrap())
        .filter(Value::is_object)
        .collect()
}

/// Returns a pod that meets the `restricted` security standard, with one container, `main`, that sleeps.
/// An annotation's key gets the prefix `aliquot.dev/` unless it has a prefix already.
pub fn pod(name: &str, annotations: Value) -> Value {
    let with_prefix = |(key, value): (&String, &Value)| {
        (if key.contains('/') { key.clone() } else { format!("aliquot.dev/{key}") }, value.clone())
    };
    let annotations = Value::from_iter(annotations.as_object().unwrap().iter().map(with_prefix));
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": { "name": name, "annotations": annotations },
        "spec": {
            "securityContext": {
                "runAsNonRoot": true, "runAsUser": 1000, "seccompProfile": { "type": "RuntimeDefault" },
            },
            "containers": [{
                "name": "main", "image": workload_image(), "command": ["sleep", "infinity"],
                "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } },
            }],
        },
    })
}

/// Combines several objects into one manifest.
pub fn list(objects: impl IntoIterator<Item = Value>) -> Value {
    json!({ "apiVersion": "v1", "kind": "List", "items": Vec::from_iter(objects) })
}

/// Returns the AdmissionReview that the API server sends to a webhook when `pod` is created.
pub fn creation_review(namespace: &str, pod: Value) -> Value {
    json!({
        "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview",
        "request": {
            "uid": "1", "operation": "CREATE", "namespace": namespace, "userInfo": {}, "object": pod,
            "kind": { "group": "", "version": "v1", "kind": "Pod" },
            "resource": { "group": "", "version": "v1", "resource": "pods" },
        },
    })
}
