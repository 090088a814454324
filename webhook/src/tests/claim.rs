//! Tests of the claim that dra mode gives a pod, and of the ways to a card that the webhook closes.

use serde_json::{Value, json};

use super::fixtures::*;

/// Returns the requests in the template for the pod's claim.
fn requests(admitted: &Admitted) -> &[Value] {
    items(&admitted.template.as_ref().unwrap()["spec"]["spec"]["devices"]["requests"])
}

#[test]
fn a_claim_never_has_a_count_or_more_than_eight_alternatives() {
    let mut cluster = TestCluster::new(DRA);
    let sizes: Vec<_> = (1..12).map(|step| step * 1000).collect();
    cluster.nodes.push(node("mixed", "NVIDIA A10", &sizes));
    let admitted = cluster
        .admit(with_limits(json!({ "aliquot.dev/memory": "50%" }), json!({ "aliquot.dev/gpu": "3" })))
        .unwrap();

    assert_eq!(
        Vec::from_iter(requests(&admitted).iter().map(|request| items(&request["firstAvailable"]).len())),
        [8; 3]
    );
    let text = admitted.template.unwrap().to_string();
    assert!(!text.contains("\"count\"") && text.contains("distinctAttribute"));
}

#[test]
fn a_tenant_cannot_skip_the_scheduler_or_get_cards_from_a_runtime_without_cdi() {
    let (cluster, mut pod) =
        (TestCluster::new("--mode=dra --strict"), annotated(json!({ "aliquot.dev/memory": "1Gi" })));
    let admitted = cluster.admit(pod.clone()).unwrap().pod;
    assert_eq!(
        admitted["spec"]["containers"][0]["env"],
        json!([{ "name": "NVIDIA_VISIBLE_DEVICES", "value": "void" }])
    );
    pod["spec"]["nodeName"] = "small".into();
    assert!(cluster.refusal(pod).contains("nodeSelector: {kubernetes.io/hostname: \"small\"}"));
}

#[test]
fn a_pod_that_kueue_manages_gets_one_exact_request() {
    let mut pod = annotated(json!({ "aliquot.dev/memory": "25%" }));
    assert_eq!(
        items(&requests(&TestCluster::new(DRA).admit(pod.clone()).unwrap())[0]["firstAvailable"]).len(),
        8
    );
    pod["metadata"]["labels"] = json!({ "kueue.x-k8s.io/queue-name": "team" });
    let admitted = TestCluster::new(DRA).admit(pod).unwrap();
    assert_eq!(
        (requests(&admitted).len(), &requests(&admitted)[0]["exactly"]["capacity"]["requests"]["memory"]),
        (1, &json!("20000Mi"))
    );
}

#[test]
fn a_pod_cannot_bring_its_own_policy_claim_or_installer() {
    let cluster = TestCluster::new(DRA);
    let honest = cluster.admit(annotated(json!({ "aliquot.dev/memory": "1Gi" }))).unwrap().pod;
    let mut forged = honest.clone();
    forged["metadata"]["annotations"]["policy.aliquot.dev/trainer"] = r#"{"version":1}"#.into();
    forged["metadata"]["annotations"]["booking.aliquot.dev/hold"] = "{}".into();
    forged["spec"]["resourceClaims"][0] = json!({ "name": "aliquot-share", "resourceClaimName": "theirs" });
    forged["spec"]["containers"][1]["env"] = json!([{ "name": "NVIDIA_VISIBLE_DEVICES", "value": "all" }]);
    assert_eq!(cluster.admit(forged).unwrap().pod, honest);

    assert!(
        cluster
            .refusal(annotated(json!({ "policy.aliquot.dev/trainer": "{}" })))
            .contains("only aliquot writes")
    );
    let template = &honest["spec"]["resourceClaims"][0]["resourceClaimTemplateName"];
    for claim in [
        json!({ "name": "x", "resourceClaimTemplateName": template }),
        json!({ "name": "x", "resourceClaimName": "other-aliquot-share-x7k2p" }),
        json!({ "name": "x", "resourceClaimName": "a-long-name-aliquot-sx7k2p" }),
    ] {
        let mut pod = annotated(json!({}));
        pod["spec"]["resourceClaims"] = json!([claim]);
        assert!(cluster.refusal(pod).contains("bypass quotas and limits"));
    }
    for path in ["etc/aliquot/policy.json", "/tmp/../etc//ld.so.preload", "/dev/./aliquot"] {
        let mut pod = honest.clone();
        pod["spec"]["containers"][0]["volumeMounts"] = json!([{ "name": "x", "mountPath": path }]);
        assert!(cluster.refusal(pod).contains("remove that mount"), "{path}");
    }

    let cluster = TestCluster::new("--strict");
    let honest = cluster.admit(annotated(json!({ "aliquot.dev/memory": "1Gi" }))).unwrap().pod;
    let mut forged = honest.clone();
    forged["spec"]["initContainers"][0]["image"] = "theirs".into();
    forged["spec"]["initContainers"][0]["args"] = json!(["--help"]);
    assert_eq!(cluster.admit(forged).unwrap().pod, honest);
}

/// A changed name would make every cluster store a second copy of each template when it is upgraded.
#[test]
fn a_template_keeps_its_name_from_one_release_to_the_next() {
    let pod = annotated(
        json!({ "aliquot.dev/memory": "trainer=25%,server=1Gi", "aliquot.dev/card-model": "A10,A100" }),
    );
    let template = TestCluster::new(DRA).admit(pod).unwrap().template.unwrap();
    assert_eq!(template["metadata"]["name"], "aliquot-share-7aab2594d1171d9772506f77");
}

#[test]
fn a_copy_of_a_pod_from_attach_mode_loses_its_installer_and_volumes() {
    let pod = annotated(json!({ "aliquot.dev/memory": "1Gi" }));
    let attached = TestCluster::new("").admit(pod).unwrap().pod;
    let spec = TestCluster::new(DRA).admit(attached).unwrap().pod["spec"].take();
    assert_eq!(
        [&spec["initContainers"], &spec["volumes"], &spec["containers"][0]["volumeMounts"]],
        [&json!([]); 3]
    );
    assert_eq!(spec["resourceClaims"][0]["name"], "aliquot-share");
}

#[test]
fn users_cannot_make_their_own_claims_or_templates_for_aliquots_cards() {
    let is_allowed = |kind: &str, name: &str, request: &Value| {
        let spec = json!({ "devices": { "requests": [request] } });
        let spec = if kind == "ResourceClaim" { spec } else { json!({ "spec": spec }) };
        respond("", create_request(kind, json!({ "metadata": { "name": name }, "spec": spec })))["allowed"]
            == true
    };
    let exact = json!({ "exactly": { "deviceClassName": "aliquot.dev" } });
    let alternative =
        json!({ "firstAvailable": [{ "deviceClassName": "other" }, { "deviceClassName": "aliquot.dev" }] });
    let other = json!({ "exactly": { "deviceClassName": "other" } });
    for kind in ["ResourceClaim", "ResourceClaimTemplate"] {
        assert_eq!(
            [&exact, &alternative, &other].map(|request| is_allowed(kind, "mine", request)),
            [false, false, true]
        );
    }
    assert!(!is_allowed("ResourceClaimTemplate", "aliquot-share-1", &other));
}
