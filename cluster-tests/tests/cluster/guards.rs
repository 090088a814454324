//! A pod's author cannot bypass a share, a quota or a namespace's limits, and is told why an attempt is refused.

use cluster_tests::*;
use serde_json::{Value, json};

use crate::helpers::{admit, templates};

#[test]
#[ignore = "needs Docker, and the control plane from scripts/install-test-tools"]
fn a_pod_cannot_get_round_the_webhook_in_dra_mode() {
    let mut cluster = Cluster::sharing(&[("A10", "24Gi")], json!({ "webhook": { "keepTemplates": "4s" } }));
    assert_eq!(templates(&cluster).len(), 0, "dry runs create nothing");
    cluster.apply(list(
        ["kept", "brief"]
            .into_iter()
            .zip(["1Gi", "2Gi"])
            .map(|(name, size)| pod(name, json!({ "memory": size }))),
    ));
    assert_eq!(templates(&cluster).len(), 2);
    cluster.remove(&cluster.placed("brief"));

    a_running_pod_cannot_bypass_its_share(&cluster, "kept");
    a_claim_that_the_webhook_did_not_make_gets_no_card(&cluster);
    warnings_reach_kubectl(&cluster);

    let needed = cluster.pod("kept")["spec"]["resourceClaims"][0]["resourceClaimTemplateName"].clone();
    wait_until("unused templates to go", [needed], || {
        Vec::from_iter(templates(&cluster).iter().map(|it| it["metadata"]["name"].clone()))
    });
    a_namespace_sets_a_default_and_a_maximum(&cluster);
    crate::availability::other_pods_do_not_depend_on_the_webhook(&mut cluster, "kept");
}

pub fn a_running_pod_cannot_bypass_its_share(cluster: &Cluster, name: &str) {
    let before = cluster.placed(name);
    let mut attempts = vec![
        (
            format!("annotate --overwrite pod {name} policy.aliquot.dev/main={{\"version\":1}}"),
            "only aliquot writes",
        ),
        (format!("annotate pod {name} booking.aliquot.dev/record-"), "only aliquot writes"),
        (format!("label --overwrite pod {name} booking.aliquot.dev/template=x"), "only aliquot writes"),
        (format!("annotate --overwrite pod {name} aliquot.dev/memory=15Gi"), "cannot grow"),
        (
            format!("debug {name} --profile=restricted --image=x --env=NVIDIA_VISIBLE_DEVICES=all"),
            "would bypass",
        ),
    ];
    if before["spec"]["initContainers"].is_array() {
        attempts.push((format!("set image pod/{name} aliquot-install=theirs"), "only aliquot writes"));
    }
    for (command, reason) in attempts {
        let refusal = cluster.kubectl(&command).unwrap_err();
        assert!(refusal.contains(reason), "{command}: {refusal}");
    }
    cluster.kubectl(&format!("debug {name} --profile=restricted --image=x")).unwrap();
    let after = cluster.pod(name);
    assert_eq!(
        after["spec"]["ephemeralContainers"][0]["env"],
        json!([{ "name": "NVIDIA_VISIBLE_DEVICES", "value": "void" }])
    );
    assert_eq!(after["metadata"]["annotations"], before["metadata"]["annotations"]);
}

fn a_claim_that_the_webhook_did_not_make_gets_no_card(cluster: &Cluster) {
    let object = |kind, spec| json!({ "apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": { "name": "own" }, "spec": spec });
    let asking = |class, count| {
        let exactly = json!({
            "deviceClassName": class,
            "count": count,
            "capacity": { "requests": { "memory": "1Mi" } },
        });
        json!({ "devices": { "requests": [{ "name": "gpu", "exactly": exactly }] } })
    };
    let borrower = |source: &str, name: &Value| {
        let mut pod = pod("borrower", json!({}));
        pod["spec"]["resourceClaims"] = json!([{ "name": "gpu", source: name }]);
        pod
    };
    for manifest in [
        object("ResourceClaim", asking("aliquot.dev", 2)),
        object("ResourceClaimTemplate", json!({ "spec": asking("aliquot.dev", 1) })),
        borrower("resourceClaimName", &cluster.claim("kept")["metadata"]["name"]),
        borrower(
            "resourceClaimTemplateName",
            &cluster.pod("kept")["spec"]["resourceClaims"][0]["resourceClaimTemplateName"],
        ),
    ] {
        assert!(
            cluster.create("", &manifest).unwrap_err().contains("bypass quotas and limits"),
            "{manifest}"
        );
    }

    // A DeviceClass that matches every device bypasses the webhook, but the agent still refuses the claim.
    let [class, claim] = [object("DeviceClass", json!({})), object("ResourceClaim", asking("own", 1))];
    cluster.apply(list([class, claim, borrower("resourceClaimName", &json!("own"))]));
    let pod = cluster.placed("borrower");
    let claim =
        cluster.plane.list("/apis/resource.k8s.io/v1/resourceclaims?fieldSelector=metadata.name%3Down");
    let refusal = cluster.nodes[0].plugin.as_ref().unwrap().prepare(&claim).unwrap().remove(0).unwrap_err();
    assert!(refusal.contains("webhook did not make this claim"), "{refusal}");
    cluster.remove(&pod);
}

fn warnings_reach_kubectl(cluster: &Cluster) {
    let warnings = |manifest: Value| {
        cluster.plane.kubectl("apply --dry-run=server --filename -", &manifest.to_string()).unwrap().1
    };
    let mut too_large = pod("too-large", json!({ "memory": "40Gi" }));
    assert!(warnings(too_large.clone()).contains("no card could ever hold 40960 MiB"));

    too_large["metadata"]["labels"] = json!({ "app": "a" });
    let template = json!({ "metadata": too_large["metadata"], "spec": too_large["spec"] });
    let spec = json!({ "selector": { "matchLabels": { "app": "a" } }, "template": template });
    let deployment =
        json!({ "apiVersion": "apps/v1", "kind": "Deployment", "metadata": { "name": "a" }, "spec": spec });
    assert!(warnings(deployment).contains("no card could ever hold 40960 MiB"));
}

fn a_namespace_sets_a_default_and_a_maximum(cluster: &Cluster) {
    let refusal = cluster.kubectl("annotate namespace team aliquot.dev/max-memory=4096").unwrap_err();
    assert!(refusal.contains("write \"4096Mi\""), "{refusal}");
    assert!(
        cluster
            .kubectl("label namespace team aliquot.dev/enforce=yes")
            .unwrap_err()
            .contains("write \"true\"")
    );
    cluster.apply(example("namespace.yaml"));

    let mut bare = pod("bare", json!({}));
    bare["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] = 1.into();
    let policy =
        || admit(cluster, &bare).unwrap()["metadata"]["annotations"]["policy.aliquot.dev/main"].clone();
    wait_until("the default", r#"{"version":1,"memory":"4Gi","cores":"25%"}"#, policy);
    assert!(
        admit(cluster, &pod("p", json!({ "memory": "20Gi" }))).unwrap_err().contains("allows at most 50%")
    );
    cluster.kubectl("label namespace team aliquot.dev/enforce-").unwrap();
}
