use serde_json::json;

use super::fixtures::*;
use super::*;

const DRA: &str = "--mode=dra --write-resources --strict";

fn limits(admitted: &Admitted) -> &Value {
    &admitted.pod["spec"]["containers"][0]["resources"]["limits"]
}

fn requests(admitted: &Admitted) -> &[Value] {
    items(&admitted.template.as_ref().unwrap()["spec"]["spec"]["devices"]["requests"])
}

#[test]
fn a_share_is_charged_the_same_however_it_is_spelled() {
    let charge =
        json!({ "aliquot.dev/memory-mib": "40000", "aliquot.dev/cores": "60", "aliquot.dev/gpu": "2" });
    for (annotations, spelled) in [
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
        assert_eq!(limits(&World::new(DRA).admit(with_limits(annotations, spelled)).unwrap()), &charge);
    }
}

#[test]
fn a_part_is_charged_as_that_of_the_largest_card_that_the_pod_could_have() {
    let charge = |annotations, selector: Value| {
        let mut pod = annotated(annotations);
        pod["spec"]["nodeSelector"] = selector;
        limits(&World::new(DRA).admit(pod).unwrap())["aliquot.dev/memory-mib"].clone()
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
    let empty = |flags| World { nodes: Vec::new(), ..World::new(flags) };
    let asking = |memory| annotated(json!({ "aliquot.dev/memory": memory }));
    assert!(empty(DRA).refusal(asking("25%")).contains("expectedCards"));
    assert!(empty(DRA).admit(asking("8Gi")).unwrap().warnings[0].contains("no node offers a card"));
    let scaled_to_zero =
        empty("--mode=dra --write-resources --expected-card=L4=20Gi").admit(asking("25%")).unwrap();
    assert_eq!(
        (&limits(&scaled_to_zero)["aliquot.dev/memory-mib"], scaled_to_zero.warnings.len()),
        (&json!("5120"), 0)
    );
}

#[test]
fn a_share_that_no_card_could_hold_gets_a_warning() {
    for (annotations, spelled, part) in [
        (json!({ "aliquot.dev/memory": "80Gi" }), json!({}), "81920 MiB"),
        (
            json!({ "aliquot.dev/memory": "30Gi", "aliquot.dev/card-model": "A10" }),
            json!({}),
            "has 20000 MiB",
        ),
        (json!({ "aliquot.dev/memory": "1Gi", "aliquot.dev/card-model": "H100" }), json!({}), "NVIDIA A10"),
        (json!({ "aliquot.dev/memory": "30Gi" }), json!({ "aliquot.dev/gpu": "2" }), "no node has 2 cards"),
    ] {
        let warnings = World::new(DRA).admit(with_limits(annotations, spelled)).unwrap().warnings;
        assert!(warnings.len() == 1 && warnings[0].contains(part), "{part}: {warnings:?}");
    }
    let together =
        annotated(json!({ "aliquot.dev/memory": "1Gi", "aliquot.dev/cores": "trainer=60,server=60" }));
    assert!(World::new(DRA).admit(together.clone()).unwrap().warnings[0].contains("120 cores"));
    assert_eq!(World::new("--write-resources").admit(together).unwrap().warnings, [""; 0]);
}

#[test]
fn what_was_probably_not_meant_gets_a_warning() {
    let world = World::new(DRA);
    let mut copy = world.admit(annotated(json!({ "aliquot.dev/memory": "25%" }))).unwrap().pod;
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
        let warnings = world.admit(pod).unwrap().warnings;
        assert!(warnings.len() == 1 && warnings[0].contains(part), "{part}: {warnings:?}");
    }
}

#[test]
fn a_namespace_gives_defaults_and_a_maximum() {
    let settings = json!({ "aliquot.dev/default-memory": "2 GiB", "aliquot.dev/max-memory": "25%", "aliquot.dev/max-cores": "40" });
    let world = |labels| World::new(DRA).in_namespace(settings.clone(), labels);
    let (open, bare) = (world(json!({})), with_limits(json!({}), json!({ "nvidia.com/gpu": "1" })));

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
        policies(&world(json!({ "aliquot.dev/enforce": "true" })).admit(bare).unwrap().pod),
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
        let message =
            World::new(DRA).in_namespace(settings, json!({})).namespace.check().unwrap_err().to_string();
        assert!(message.contains(part), "{message}");
    }
}

#[test]
fn a_claim_never_has_a_count_or_more_than_eight_alternatives() {
    let mut world = World::new(DRA);
    let model = world.nodes[0].cards[0].clone();
    world.nodes[0].cards.extend((1..12).map(|it| Card { usable_mib: it * 1000, ..model.clone() }));
    let admitted = world
        .admit(with_limits(json!({ "aliquot.dev/memory": "50%" }), json!({ "aliquot.dev/gpu": "3" })))
        .unwrap();

    assert_eq!(
        Vec::from_iter(requests(&admitted).iter().map(|it| items(&it["firstAvailable"]).len())),
        [8; 3]
    );
    let text = admitted.template.unwrap().to_string();
    assert!(!text.contains("\"count\"") && text.contains("distinctAttribute"));
}

#[test]
fn a_tenant_gets_no_card_past_the_scheduler_or_from_a_runtime_without_cdi() {
    let (world, mut pod) =
        (World::new("--mode=dra --strict"), annotated(json!({ "aliquot.dev/memory": "1Gi" })));
    let admitted = world.admit(pod.clone()).unwrap().pod;
    assert_eq!(
        admitted["spec"]["containers"][0]["env"],
        json!([{ "name": "NVIDIA_VISIBLE_DEVICES", "value": "void" }])
    );
    pod["spec"]["nodeName"] = "small".into();
    assert!(world.refusal(pod).contains("nodeSelector: {kubernetes.io/hostname: \"small\"}"));
}

#[test]
fn a_pod_that_kueue_manages_gets_one_exact_request() {
    let mut pod = annotated(json!({ "aliquot.dev/memory": "25%" }));
    assert_eq!(items(&requests(&World::new(DRA).admit(pod.clone()).unwrap())[0]["firstAvailable"]).len(), 8);
    pod["metadata"]["labels"] = json!({ "kueue.x-k8s.io/queue-name": "team" });
    let admitted = World::new(DRA).admit(pod).unwrap();
    assert_eq!(
        (requests(&admitted).len(), &requests(&admitted)[0]["exactly"]["capacity"]["requests"]["memory"]),
        (1, &json!("20000Mi"))
    );
}

#[test]
fn a_pod_cannot_bring_its_own_marks_claim_or_installer() {
    let world = World::new(DRA);
    let honest = world.admit(annotated(json!({ "aliquot.dev/memory": "1Gi" }))).unwrap().pod;
    let mut forged = honest.clone();
    forged["metadata"]["annotations"]["policy.aliquot.dev/trainer"] = r#"{"version":1}"#.into();
    forged["metadata"]["annotations"]["booking.aliquot.dev/hold"] = "{}".into();
    forged["spec"]["resourceClaims"][0] = json!({ "name": "aliquot-share", "resourceClaimName": "theirs" });
    forged["spec"]["containers"][1]["env"] = json!([{ "name": "NVIDIA_VISIBLE_DEVICES", "value": "all" }]);
    assert_eq!(world.admit(forged).unwrap().pod, honest);

    assert!(
        world
            .refusal(annotated(json!({ "policy.aliquot.dev/trainer": "{}" })))
            .contains("only aliquot writes")
    );
    for claim in [
        json!({ "name": "x", "resourceClaimTemplateName": honest["spec"]["resourceClaims"][0]["resourceClaimTemplateName"] }),
        json!({ "name": "x", "resourceClaimName": "other-aliquot-share-x7k2p" }),
        json!({ "name": "x", "resourceClaimName": "a-long-name-aliquot-sx7k2p" }),
    ] {
        let mut pod = annotated(json!({}));
        pod["spec"]["resourceClaims"] = json!([claim]);
        assert!(world.refusal(pod).contains("past quotas and limits"));
    }
    for path in ["etc/aliquot/policy.json", "/tmp/../etc//ld.so.preload", "/dev/./aliquot"] {
        let mut pod = honest.clone();
        pod["spec"]["containers"][0]["volumeMounts"] = json!([{ "name": "x", "mountPath": path }]);
        assert!(world.refusal(pod).contains("remove that mount"), "{path}");
    }

    let world = World::new("--strict");
    let honest = world.admit(annotated(json!({ "aliquot.dev/memory": "1Gi" }))).unwrap().pod;
    let mut forged = honest.clone();
    forged["spec"]["initContainers"][0]["image"] = "theirs".into();
    forged["spec"]["initContainers"][0]["args"] = json!(["--help"]);
    assert_eq!(world.admit(forged).unwrap().pod, honest);
}

#[test]
fn a_pod_on_a_mig_instance_is_attached_in_either_mode_and_not_charged_to_the_node() {
    let pod = with_limits(json!({ "aliquot.dev/memory": "4Gi" }), json!({ "nvidia.com/mig-1g.10gb": "1" }));
    let admitted = World::new(DRA).admit(pod).unwrap();
    assert_eq!((limits(&admitted), &admitted.template), (&json!({ "nvidia.com/mig-1g.10gb": "1" }), &None));
    assert_eq!(admitted.pod["spec"]["initContainers"][0]["name"], "aliquot-install");
}

#[test]
fn a_workload_hears_what_its_pods_would() {
    let world = World::new(DRA);
    let warnings = |workload: Value| {
        world.within(|around| crate::guard::foresee(&workload, &world.rules, around)).concat()
    };
    let template = annotated(json!({ "aliquot.dev/memory": "4096" }));
    assert!(
        warnings(json!({ "spec": { "jobTemplate": { "spec": { "template": template } } } }))
            .contains("\"4096Mi\"")
    );
    let misplaced = json!({ "kind": "Job", "metadata": template["metadata"], "spec": { "template": annotated(json!({})) } });
    assert!(warnings(misplaced).contains("put it on the pod template"));
}

#[test]
fn no_shape_of_pod_makes_it_panic() {
    let world = World::new(
        "--mode=dra --write-resources --strict --compatibility --runtime-class=r --retired-scheduler=",
    );
    let annotations = json!({ "aliquot.dev/cores": "30", "gpu-fraction": "0.5" });
    for world in [&world, &World::new("--strict --write-resources --compatibility")] {
        let whole =
            world.admit(with_limits(annotations.clone(), json!({ "nvidia.com/gpu": "1" }))).unwrap().pod;
        let mut paths = vec![String::new()];
        while let Some(path) = paths.pop() {
            let part = whole.pointer(&path).unwrap();
            paths.extend(pod::keys(part).map(|key| format!("{path}/{}", key.replace('/', "~1"))));
            paths.extend((0..items(part).len()).map(|index| format!("{path}/{index}")));
            for wrong in [json!(null), json!(7), json!("x"), json!([7]), json!({})] {
                let mut pod = whole.clone();
                *pod.pointer_mut(&path).unwrap() = wrong;
                let outcome = world.within(|around| {
                    let _ = crate::update::update(&whole, pod.clone(), &rules(DRA), around);
                    admit(pod, &world.rules, around)
                });
                assert!(outcome.map_or_else(
                    |refusal| !refusal.to_string().is_empty(),
                    |it| !it.pod.is_string() || path.is_empty()
                ));
            }
        }
    }
}
