//! What the tests apply.

use ld_preload_tests::repository;
use serde_json::{Value, json};

use crate::workload_image;

/// A manifest from `examples/`, with the tests' image in it.
pub fn example(file: &str) -> String {
    let manifest = std::fs::read_to_string(repository().join("examples").join(file)).unwrap();
    manifest.replace("your-cuda-image", workload_image())
}

/// The documents in a file from `examples/`.
pub fn example_objects(file: &str) -> Vec<Value> {
    yaml_objects(&example(file))
}

/// The documents in a YAML text.
pub fn yaml_objects(text: &str) -> Vec<Value> {
    text.split("\n---\n")
        .map(|document| serde_saphyr::from_str(document).unwrap())
        .filter(Value::is_object)
        .collect()
}

/// A pod that meets the `restricted` standard, with a container `main` that sleeps. Keys without a domain
/// are put in aliquot's.
pub fn pod(name: &str, annotations: Value) -> Value {
    let in_domain = |(key, value): (&String, &Value)| {
        (if key.contains('/') { key.clone() } else { format!("aliquot.dev/{key}") }, value.clone())
    };
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": { "name": name, "annotations": Value::from_iter(annotations.as_object().unwrap().iter().map(in_domain)) },
        "spec": {
            "securityContext": { "runAsNonRoot": true, "runAsUser": 1000, "seccompProfile": { "type": "RuntimeDefault" } },
            "containers": [{
                "name": "main", "image": workload_image(), "command": ["sleep", "infinity"],
                "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } },
            }],
        },
    })
}

/// Several objects as one manifest.
pub fn list(objects: impl IntoIterator<Item = Value>) -> Value {
    json!({ "apiVersion": "v1", "kind": "List", "items": Vec::from_iter(objects) })
}
