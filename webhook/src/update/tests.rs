use super::*;
use crate::admit::fixtures::*;

fn running(annotations: Value) -> Value {
    let mut pod = World::new("--write-resources").admit(annotated(annotations)).unwrap().pod;
    pod["spec"]["nodeName"] = "small".into();
    pod
}

fn annotate(pod: &Value, key: &str, value: impl Into<Value>) -> Result<Value, String> {
    let (mut new, value) = (pod.clone(), value.into());
    let annotations = map_at(&mut new, &["metadata", "annotations"]);
    if value.is_null() {
        annotations.remove(key)
    } else {
        annotations.insert(key.into(), value)
    };
    let review = |new| {
        World::new("").within(|around| update(pod, new, &rules(""), around)).map_err(|it| it.to_string())
    };
    review(new).inspect(|once| assert_eq!(review(once.clone()).as_ref(), Ok(once)))
}

#[test]
fn a_share_moves_anywhere_up_to_what_it_was_admitted_with() {
    let pod = running(json!({ "aliquot.dev/memory": "50%", "aliquot.dev/cores": "40" }));
    let cut = annotate(&pod, keys::MEMORY, "2Gi").unwrap();
    assert_eq!(policies(&cut), ["trainer 2Gi 40%"]);
    assert_eq!(policies(&annotate(&cut, keys::MEMORY, "10000Mi").unwrap()), ["trainer 10000Mi 40%"]);
    assert_eq!(policies(&annotate(&cut, keys::MEMORY, Value::Null).unwrap()), ["trainer 50% 40%"]);
    for (key, value) in [(keys::MEMORY, "10001Mi"), (keys::MEMORY, "51%"), (keys::CORES, "41")] {
        assert!(annotate(&cut, key, value).unwrap_err().contains("cannot grow"), "{value}");
    }
}

#[test]
fn nothing_else_of_aliquots_can_change() {
    let pod = running(json!({ "aliquot.dev/memory": "trainer=1Gi" }));
    for (key, value, part) in [
        ("policy.aliquot.dev/trainer", json!(r#"{"version":1}"#), "only aliquot writes"),
        ("policy.aliquot.dev/trainer", Value::Null, "only aliquot writes"),
        (BOOKING, Value::Null, "only aliquot writes"),
        (keys::MEMORY, json!("trainer=1Gi,server=1Gi"), "\"server\" has a share is fixed"),
        (keys::BURST, json!("true"), "is fixed"),
        ("aliquot.dev/memroy", json!("1Gi"), "\"aliquot.dev/memory\""),
    ] {
        assert!(annotate(&pod, key, value).unwrap_err().contains(part), "{key}");
    }
    assert!(annotate(&annotated(json!({})), keys::CORES, "30").unwrap_err().contains("is fixed"));
    assert!(annotate(&pod, "team", "a").is_ok());

    let mut swapped = pod.clone();
    swapped["spec"]["initContainers"][0]["image"] = "theirs".into();
    assert!(World::new("").within(|around| update(&pod, swapped, &rules(""), around)).is_err());
}

#[test]
fn a_pod_with_no_recorded_booking_keeps_its_first_policy_as_its_ceiling() {
    let pod = annotated(json!({
        "aliquot.dev/memory": "8Gi",
        "installer.aliquot.dev/image": "aliquot:old",
        "policy.aliquot.dev/trainer": r#"{"version":1,"memory":"8Gi"}"#,
    }));
    let cut = annotate(&pod, keys::MEMORY, "1Gi").unwrap();
    assert_eq!(policies(&annotate(&cut, keys::MEMORY, "8Gi").unwrap()), ["trainer 8Gi -"]);
    assert!(annotate(&cut, keys::MEMORY, "9Gi").is_err());
}

#[test]
fn an_ephemeral_container_gets_no_card_and_none_of_aliquots_volumes() {
    let pod = running(json!({ "aliquot.dev/memory": "1Gi" }));
    let debug = |container: Value| {
        let mut new = pod.clone();
        new["spec"]["ephemeralContainers"] = json!([container]);
        add_ephemeral(&pod, new).map(|pod| pod["spec"]["ephemeralContainers"][0]["env"][0]["value"].clone())
    };
    assert_eq!(debug(json!({ "name": "d" })).unwrap(), "void");
    assert!(debug(json!({ "name": "d", "volumeMounts": [{ "name": "aliquot-library" }] })).is_err());
    assert!(
        debug(json!({ "name": "d", "env": [{ "name": "NVIDIA_VISIBLE_DEVICES", "value": "all" }] })).is_err()
    );
}
