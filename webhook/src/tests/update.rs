//! Tests of changes to a pod that already exists.

use aliquot_cluster::names::BOOKING;
use serde_json::{Value, json};

use super::fixtures::*;
use crate::parse::keys;

/// Returns an admitted pod that is bound to the node `small`.
fn running(annotations: Value) -> Value {
    let mut pod = TestCluster::new("--write-resources").admit(annotated(annotations)).unwrap().pod;
    pod["spec"]["nodeName"] = "small".into();
    pod
}

/// Sets an annotation, or removes it if the value is null. It also checks that a second review changes
/// nothing.
fn annotate(pod: &Value, key: &str, value: impl Into<Value>) -> Result<Value, String> {
    let mut new = pod.clone();
    let annotations = new["metadata"]["annotations"].as_object_mut().unwrap();
    match value.into() {
        Value::Null => annotations.remove(key),
        value => annotations.insert(key.into(), value),
    };
    let review = |new| TestCluster::new("").update(pod, new);
    review(new).inspect(|once| assert_eq!(review(once.clone()).as_ref(), Ok(once)))
}

#[test]
fn a_share_can_be_resized_up_to_its_booking() {
    let pod = running(json!({ "aliquot.dev/memory": "50%", "aliquot.dev/cores": "40" }));
    let shrunk = annotate(&pod, keys::MEMORY, "2Gi").unwrap();
    assert_eq!(policies(&shrunk), ["trainer 2Gi 40%"]);
    assert_eq!(policies(&annotate(&shrunk, keys::MEMORY, "10000Mi").unwrap()), ["trainer 10000Mi 40%"]);
    assert_eq!(policies(&annotate(&shrunk, keys::MEMORY, Value::Null).unwrap()), ["trainer 50% 40%"]);
    for (key, value) in [(keys::MEMORY, "10001Mi"), (keys::MEMORY, "51%"), (keys::CORES, "41")] {
        assert!(annotate(&shrunk, key, value).unwrap_err().contains("cannot grow"), "{value}");
    }
}

#[test]
fn aliquots_other_fields_cannot_change() {
    let pod = running(json!({ "aliquot.dev/memory": "trainer=1Gi" }));
    for (key, value, part) in [
        ("policy.aliquot.dev/trainer", json!(r#"{"version":1}"#), "only aliquot writes"),
        ("policy.aliquot.dev/trainer", Value::Null, "only aliquot writes"),
        (BOOKING, Value::Null, "only aliquot writes"),
        (keys::MEMORY, json!("trainer=1Gi,server=1Gi"), "\"server\" has a share is fixed"),
        (keys::PRIORITY, json!("high"), "is fixed"),
        ("aliquot.dev/memroy", json!("1Gi"), "\"aliquot.dev/memory\""),
    ] {
        assert!(annotate(&pod, key, value).unwrap_err().contains(part), "{key}");
    }
    assert!(annotate(&annotated(json!({})), keys::CORES, "30").unwrap_err().contains("is fixed"));
    assert!(annotate(&pod, "team", "a").is_ok());

    let mut swapped = pod.clone();
    swapped["spec"]["initContainers"][0]["image"] = "theirs".into();
    assert!(TestCluster::new("").update(&pod, swapped).unwrap_err().contains("the image of aliquot-install"));
}

#[test]
fn a_pod_with_no_recorded_booking_cannot_grow_beyond_its_first_policy() {
    let pod = annotated(json!({
        "aliquot.dev/memory": "8Gi",
        "installer.aliquot.dev/image": "aliquot:old",
        "policy.aliquot.dev/trainer": r#"{"version":1,"memory":"8Gi"}"#,
    }));
    let shrunk = annotate(&pod, keys::MEMORY, "1Gi").unwrap();
    assert_eq!(policies(&annotate(&shrunk, keys::MEMORY, "8Gi").unwrap()), ["trainer 8Gi -"]);
    assert!(annotate(&shrunk, keys::MEMORY, "9Gi").is_err());
}

#[test]
fn applying_the_original_manifest_again_changes_nothing() {
    let cluster =
        TestCluster::new("--mode=dra --compatibility --retired-scheduler=hami --scheduler-name=packer");
    let mut manifest = with_limits(json!({}), json!({ "nvidia.com/gpu": "1", "nvidia.com/gpumem": "1000" }));
    manifest["spec"]["schedulerName"] = "hami".into();
    let stored = cluster.admit(manifest.clone()).unwrap().pod;

    let mut reapplied = stored.clone();
    reapplied["spec"]["schedulerName"] = "hami".into();
    reapplied["spec"]["containers"][0]["resources"]["limits"] =
        manifest["spec"]["containers"][0]["resources"]["limits"].take();

    assert_eq!(cluster.update(&stored, reapplied), Ok(stored));
}

#[test]
fn an_ephemeral_container_gets_no_card_and_none_of_aliquots_volumes() {
    let pod = running(json!({ "aliquot.dev/memory": "1Gi" }));
    let add = |container: Value| {
        let mut new = pod.clone();
        new["spec"]["ephemeralContainers"] = json!([container]);
        let response = respond("", update_request("ephemeralcontainers", &pod, &new));
        (response["allowed"] == true)
            .then(|| apply_response(new, &response)["spec"]["ephemeralContainers"][0].take())
    };
    let variable = |value| json!([{ "name": "NVIDIA_VISIBLE_DEVICES", "value": value }]);
    assert_eq!(
        add(json!({ "name": "d", "future": 1 })),
        Some(json!({ "name": "d", "future": 1, "env": variable("void") }))
    );
    assert_eq!(add(json!({ "name": "d", "volumeMounts": [{ "name": "aliquot-library" }] })), None);
    assert_eq!(add(json!({ "name": "d", "env": variable("all") })), None);
}
