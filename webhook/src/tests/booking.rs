//! Tests of what a share is charged, of a namespace's settings, and of the warnings that depend on the cards.

use serde_json::{Value, json};

use super::fixtures::*;

#[test]
fn a_share_is_charged_the_same_however_it_is_spelled() {
    let charge =
        json!({ "aliquot.dev/memory-mib": "40000", "aliquot.dev/cores": "60", "aliquot.dev/gpu": "2" });
    for (annotations, limits) in [
        (json!({ "aliquot.dev/memory": "25%", "aliquot.dev/cores": "30" }), json!({ "nvidia.com/gpu": "2" })),
        (
            json!({ "aliquot.dev/memory": "20000Mi", "aliquot.dev/cores": "29.5" }),
            json!({ "aliquot.dev/gpu": "2" }),
        ),
        (
            json!({ "aliquot.dev/cores": "30" }),
            json!({ "aliquot.dev/memory-mib": "40000", "aliquot.dev/gpu": "2" }),
        ),
        (json!({}), charge.clone()),
    ] {
        assert_eq!(TestCluster::new(DRA).admit(with_limits(annotations, limits)).unwrap().limits(), &charge);
    }
}

#[test]
fn a_percentage_is_charged_as_part_of_the_largest_card_that_the_pod_could_get() {
    let charge = |annotations, selector: Value| {
        let mut pod = annotated(annotations);
        pod["spec"]["nodeSelector"] = selector;
        TestCluster::new(DRA).admit(pod).unwrap().limits()["aliquot.dev/memory-mib"].clone()
    };
    assert_eq!(charge(json!({ "aliquot.dev/cores": "10" }), json!({})), "80000");
    assert_eq!(charge(json!({ "aliquot.dev/memory": "50%" }), json!({ "size": "small" })), "10000");
    for (model, mib) in [("a10", "10000"), (" A100 80gb", "40000"), ("T4, A10", "10000")] {
        assert_eq!(
            charge(json!({ "aliquot.dev/memory": "50%", "aliquot.dev/card-model": model }), json!({})),
            mib
        );
    }
}

#[test]
fn with_no_card_known_only_a_size_can_be_booked() {
    let empty = TestCluster::without_nodes;
    let asking = |memory| annotated(json!({ "aliquot.dev/memory": memory }));
    assert!(empty(DRA).refusal(asking("25%")).contains("expectedCards"));
    assert!(empty(DRA).admit(asking("8Gi")).unwrap().warnings[0].contains("no node offers a card"));
    let scaled_to_zero =
        empty("--mode=dra --write-resources --expected-card=L4=20Gi").admit(asking("25%")).unwrap();
    assert_eq!(
        (&scaled_to_zero.limits()["aliquot.dev/memory-mib"], scaled_to_zero.warnings.len()),
        (&json!("5120"), 0)
    );
}

#[test]
fn a_share_that_no_card_could_hold_gets_a_warning() {
    for (annotations, limits, part) in [
        (json!({ "aliquot.dev/memory": "80Gi" }), json!({}), "81920 MiB"),
        (
            json!({ "aliquot.dev/memory": "30Gi", "aliquot.dev/card-model": "A10" }),
            json!({}),
            "has 20000 MiB",
        ),
        (json!({ "aliquot.dev/memory": "1Gi", "aliquot.dev/card-model": "H100" }), json!({}), "NVIDIA A10"),
        (json!({ "aliquot.dev/memory": "30Gi" }), json!({ "aliquot.dev/gpu": "2" }), "no node has 2 cards"),
    ] {
        let warnings = TestCluster::new(DRA).admit(with_limits(annotations, limits)).unwrap().warnings;
        assert!(warnings.len() == 1 && warnings[0].contains(part), "{part}: {warnings:?}");
    }
    let together =
        annotated(json!({ "aliquot.dev/memory": "1Gi", "aliquot.dev/cores": "trainer=60,server=60" }));
    assert!(TestCluster::new(DRA).admit(together.clone()).unwrap().warnings[0].contains("120 cores"));
    let attached = TestCluster::new("--write-resources").admit(together).unwrap().warnings;
    assert!(attached.len() == 1 && attached[0].contains("not a floor"), "{attached:?}");
}

#[test]
fn a_likely_mistake_gets_a_warning() {
    let cluster = TestCluster::new(DRA);
    let mut copy = cluster.admit(annotated(json!({ "aliquot.dev/memory": "25%" }))).unwrap().pod;
    copy["metadata"] = json!({ "name": "copy" });
    let default_is_second =
        json!({ "aliquot.dev/memory": "1Gi", "kubectl.kubernetes.io/default-container": "server" });
    for (pod, part) in [
        (copy, "--keep-annotations"),
        (
            annotated(json!({ "aliquot.dev/cores": "10", "aliquot.dev/card-model": "A10" })),
            "books all of a card's",
        ),
        (annotated(default_is_second), "not to the default one"),
        (
            annotated(json!({ "aliquot.dev/memory": "60%" })),
            "48000 MiB, which keeps it off nodes of NVIDIA A10",
        ),
    ] {
        let warnings = cluster.admit(pod).unwrap().warnings;
        assert!(warnings.len() == 1 && warnings[0].contains(part), "{part}: {warnings:?}");
    }
}

#[test]
fn a_namespace_gives_defaults_and_a_maximum() {
    let settings = json!({
        "aliquot.dev/default-memory": "2 GiB",
        "aliquot.dev/max-memory": "25%",
        "aliquot.dev/max-cores": "40",
    });
    let cluster = |labels| TestCluster::new(DRA).in_namespace(settings.clone(), labels);
    let (open, bare) = (cluster(json!({})), with_limits(json!({}), json!({ "nvidia.com/gpu": "1" })));

    assert_eq!(
        policies(&open.admit(annotated(json!({ "aliquot.dev/cores": "10" }))).unwrap().pod),
        ["trainer 2Gi 10%"]
    );
    assert_eq!(
        policies(&open.admit(annotated(json!({ "aliquot.dev/memory": "4Gi" }))).unwrap().pod),
        ["trainer 4Gi 40%"]
    );
    assert!(
        open.refusal(annotated(json!({ "aliquot.dev/memory": "8Gi" })))
            .contains("\"team\" allows at most 25%")
    );
    assert!(open.refusal(annotated(json!({ "aliquot.dev/cores": "41" }))).contains("at most 40%"));
    assert_eq!(open.admit(bare.clone()).unwrap().pod, bare);
    assert_eq!(
        policies(&cluster(json!({ "aliquot.dev/enforce": "true" })).admit(bare).unwrap().pod),
        ["trainer 2Gi 40%"]
    );

    for (settings, part) in [
        (json!({ "aliquot.dev/max-memroy": "1Gi" }), "\"aliquot.dev/max-memory\""),
        (json!({ "aliquot.dev/max-memory": "4096" }), "\"4096Mi\""),
        (
            json!({ "aliquot.dev/max-cores": "10", "aliquot.dev/default-cores": "20" }),
            "more than the namespace's maximum",
        ),
    ] {
        let message = TestCluster::new(DRA)
            .in_namespace(settings, json!({}))
            .namespace
            .validate()
            .unwrap_err()
            .to_string();
        assert!(message.contains(part), "{message}");
    }
}

#[test]
fn a_pod_on_a_mig_instance_is_attached_in_either_mode_and_not_charged_to_the_node() {
    let pod = with_limits(json!({ "aliquot.dev/memory": "4Gi" }), json!({ "nvidia.com/mig-1g.10gb": "1" }));
    let admitted = TestCluster::new(DRA).admit(pod).unwrap();
    assert_eq!((admitted.limits(), &admitted.template), (&json!({ "nvidia.com/mig-1g.10gb": "1" }), &None));
    assert_eq!(admitted.pod["spec"]["initContainers"][0]["name"], "aliquot-install");
}
