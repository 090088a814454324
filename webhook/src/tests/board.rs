//! Tests of what a pod is told about floors, burst and priority, and of changing the burst of a running pod.

use serde_json::{Value, json};

use super::fixtures::*;
use crate::parse::keys;

const NO_BOARD: &str = "--mode=dra --no-board";

fn admitted(flags: &str, annotations: Value) -> Value {
    TestCluster::new(flags).admit(annotated(annotations)).unwrap().pod
}

/// Sets an annotation of a running pod, or removes it if the value is null. Returns the stored pod and the warnings.
fn annotate(flags: &str, old: &Value, key: &str, value: impl Into<Value>) -> (Value, String) {
    let mut new = old.clone();
    new["metadata"]["annotations"][key] = value.into();
    new["metadata"]["annotations"].as_object_mut().unwrap().retain(|_, value| !value.is_null());
    let response = respond(flags, update_request("", old, &new));
    let warnings = items(&response["warnings"]).iter().filter_map(Value::as_str).collect();
    (TestCluster::new(flags).update(old, new).unwrap(), warnings)
}

/// Returns the containers whose policies allow a burst.
fn bursting(pod: &Value) -> Vec<&'static str> {
    let has_burst = |name: &&str| {
        let policy = pod["metadata"]["annotations"][format!("policy.aliquot.dev/{name}")].as_str();
        policy.is_some_and(|policy| policy.contains(r#""burst":true"#))
    };
    ["trainer", "server"].into_iter().filter(has_burst).collect()
}

#[test]
fn a_pod_that_books_cores_without_a_board_gets_one_short_warning() {
    let booked = json!({ keys::MEMORY: "1Gi", keys::CORES: "trainer=30,server=20" });
    for (flags, reason) in [("", "in attach mode"), (NO_BOARD, "with the board off")] {
        let plain = TestCluster::new(&format!("{flags} --compatibility"));
        let with_default =
            TestCluster::new(flags).in_namespace(json!({ "aliquot.dev/default-cores": "10" }), json!({}));
        let hami =
            with_limits(json!({}), json!({ "nvidia.com/gpumem": "1000", "nvidia.com/gpucores": "30" }));
        for (cluster, pod) in [
            (&plain, annotated(booked.clone())),
            (&plain, hami),
            (&with_default, annotated(json!({ keys::MEMORY: "1Gi" }))),
        ] {
            let warnings = cluster.admit(pod).unwrap().warnings;
            let [warning] = &warnings[..] else { panic!("{warnings:?}") };
            assert!(warning.contains("a ceiling and not a floor") && warning.contains(reason), "{warning}");
            assert!(warning.len() <= 120, "Kubernetes asks for warnings of at most 120 characters");
        }
    }
}

#[test]
fn a_pod_that_loses_no_floor_gets_no_warning() {
    let booked = json!({ keys::MEMORY: "1Gi", keys::CORES: "30" });
    for (flags, pod) in [
        (DRA, annotated(booked.clone())),
        ("", annotated(json!({ keys::MEMORY: "1Gi" }))),
        ("", with_limits(booked, json!({ "nvidia.com/mig-1g.10gb": "1" }))),
        (NO_BOARD, annotated(json!({ keys::MEMORY: "1Gi", keys::CORES: "30", keys::EXCLUSIVE: "true" }))),
    ] {
        assert_eq!(TestCluster::new(flags).admit(pod).unwrap().warnings, [""; 0], "{flags}");
    }
}

#[test]
fn burst_and_priority_get_a_warning_while_the_board_is_off() {
    let asking =
        json!({ keys::MEMORY: "1Gi", keys::CORES: "30", keys::BURST: "true", keys::PRIORITY: "low" });
    let Admitted { pod, warnings, .. } = TestCluster::new(NO_BOARD).admit(annotated(asking)).unwrap();
    assert_eq!((policies(&pod), bursting(&pod)), (vec!["trainer 1Gi 30%".to_owned()], vec![]));
    for (warning, key) in [(&warnings[0], keys::BURST), (&warnings[1], keys::PRIORITY)] {
        assert!(
            warning.starts_with(&format!("{key} has no effect in dra mode with the board off")),
            "{warning}"
        );
    }
}

#[test]
fn a_running_pod_gains_and_loses_burst_and_keeps_the_rest_of_its_share() {
    let pod = admitted(DRA, json!({ keys::MEMORY: "2Gi", keys::CORES: "trainer=30,server=20" }));
    let (pod, _) = annotate(DRA, &pod, keys::MEMORY, "1Gi");

    let (both, warnings) = annotate(DRA, &pod, keys::BURST, " True");
    assert_eq!((bursting(&both), warnings.as_str()), (vec!["trainer", "server"], ""));
    assert_eq!(policies(&both), ["trainer 1Gi 30%", "server 1Gi 20%"]);
    assert_eq!(bursting(&annotate(DRA, &both, keys::CORES, "10").0), ["trainer", "server"]);
    assert_eq!(bursting(&annotate(DRA, &both, keys::BURST, "server=true").0), ["server"]);
    assert_eq!(annotate(DRA, &both, keys::BURST, Value::Null).0, pod);
}

#[test]
fn a_burst_that_a_pod_was_admitted_with_can_be_taken_away() {
    let pod = admitted(DRA, json!({ keys::MEMORY: "1Gi", keys::CORES: "30", keys::BURST: "true" }));
    assert_eq!(bursting(&pod), ["trainer"]);
    for value in [json!("false"), Value::Null] {
        assert_eq!(bursting(&annotate(DRA, &pod, keys::BURST, value).0), [""; 0]);
    }
    let mut mistyped = pod.clone();
    mistyped["metadata"]["annotations"][keys::BURST] = "ture".into();
    assert!(TestCluster::new(DRA).update(&pod, mistyped).unwrap_err().contains("neither true nor false"));
}

#[test]
fn a_running_pod_is_warned_of_a_burst_that_cannot_work() {
    let booked = json!({ keys::MEMORY: "1Gi", keys::CORES: "30" });
    for (admitted_with, flags, annotations, reason) in [
        ("", "", booked.clone(), "in attach mode"),
        ("", DRA, booked.clone(), "in attach mode"),
        (NO_BOARD, NO_BOARD, booked, "with the board off"),
        (DRA, DRA, json!({ keys::MEMORY: "1Gi" }), "has no cores share"),
        (DRA, DRA, json!({}), "asks for no share"),
    ] {
        let (pod, warnings) = annotate(flags, &admitted(admitted_with, annotations), keys::BURST, "true");
        assert!(
            warnings.starts_with("aliquot.dev/burst has no effect") && warnings.contains(reason),
            "{warnings}"
        );
        assert!(admitted_with == DRA || bursting(&pod).is_empty(), "{reason}");
    }
}

#[test]
fn a_burst_for_a_container_with_no_share_gets_a_warning() {
    let pod = admitted(DRA, json!({ keys::MEMORY: "1Gi", keys::CORES: "30" }));
    let (_, warnings) = annotate(DRA, &pod, keys::BURST, "server=true");
    assert!(warnings.contains("no effect on container \"server\", which has no share"), "{warnings}");
}

#[test]
fn cores_for_a_running_pod_that_booked_none_come_with_a_warning() {
    let (pod, warnings) = annotate(DRA, &admitted(DRA, json!({ keys::MEMORY: "1Gi" })), keys::CORES, "20");
    assert_eq!(policies(&pod), ["trainer 1Gi 20%"]);
    assert!(warnings.contains("booked no cores, so its new cores are a ceiling"), "{warnings}");
}
