//! The webhook stays available while its certificate changes or a replica stops, and it survives bad requests. When it
//! is down, only pods with a share are refused.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use base64::prelude::{BASE64_STANDARD, Engine};
use cluster_tests::*;
use ld_preload_tests::stdout_of;
use serde_json::{Value, json};

use crate::helpers::admit;

const CONFIGURATION: &str =
    "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/aliquot-webhook";

/// Stops every replica of the webhook. `pod_with_share` names an existing pod, which must stay editable.
pub fn other_pods_do_not_depend_on_the_webhook(cluster: &mut Cluster, pod_with_share: &str) {
    let mut other = pod("other", json!({ "aliquots.example/batch": "7" }));
    other["metadata"]["labels"]["hami.io/webhook"] = "ignore".into();
    other["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] = 1.into();
    other["spec"]["automountServiceAccountToken"] = false.into();
    let with_webhook = admit(cluster, &other).unwrap();

    assert!(cluster.webhooks.drain(..).all(|webhook| !webhook.running.main().log().contains("forbidden")));

    assert_eq!(admit(cluster, &other).unwrap()["spec"], with_webhook["spec"]);
    other["spec"]["schedulerName"] = "hami-scheduler".into();
    admit(cluster, &other).unwrap();
    let message = admit(cluster, &pod("p", json!({ "cores": "30" }))).unwrap_err();
    assert!(message.contains("failed calling webhook"), "{message}");
    cluster.kubectl(&format!("label pod {pod_with_share} team=a")).unwrap();
    cluster.kubectl(&format!("delete pod {pod_with_share} --force")).unwrap();
}

/// Keeps submitting pods while `work` runs. The webhook must admit and change every one.
fn while_pods_are_created(cluster: &Cluster, work: impl FnOnce()) {
    let (is_done, plane, pod) =
        (AtomicBool::new(false), &cluster.plane, pod("p", json!({ "memory": "1Gi" })));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                let stored = plane.call("POST", "/api/v1/namespaces/team/pods?dryRun=All", &pod).unwrap();
                assert!(stored["metadata"]["annotations"]["policy.aliquot.dev/main"].is_string());
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_done.store(true, Relaxed);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    });
}

/// Returns the certificate that a webhook serves now, as the body of a PEM block.
fn served_certificate(port: u16) -> String {
    let mut client = Command::new("openssl");
    let output = client.args(["s_client", "-connect", &format!("127.0.0.1:{port}")]).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    printed.split("-----").nth(2).unwrap_or_else(|| panic!("{printed}")).to_owned()
}

/// Creates a certificate and its key for the webhook's Service.
fn webhook_certificate() -> [String; 2] {
    new_certificate(&format!("DNS:aliquot-webhook.{SYSTEM}.svc"))
}

#[test]
#[ignore = "needs Docker, and the control plane from scripts/install-test-tools"]
fn no_pod_notices_a_new_certificate_or_a_replica_that_goes() {
    let values = json!({ "webhook": { "drainSeconds": 2, "certificate": { "lifetime": "12s" } } });
    let cluster = Cluster::start(Kubernetes::Plain, values);
    while_pods_are_created(&cluster, || {
        let mut served = BTreeSet::new();
        wait_until("two rotations", 3, || {
            served.insert(served_certificate(cluster.webhooks[0].port));
            served.len()
        });

        let (leaving, staying) = (&cluster.webhooks[0], cluster.webhooks[1].port);
        stdout_of(docker("kill --signal TERM").arg(&leaving.running.main().0));
        wait_until("the replica to report that it is draining", "draining\n", || leaving.fetch("/readyz"));
        cluster.route_to([staying]);
        assert_eq!(stdout_of(docker("wait").arg(&leaving.running.main().0)), "0\n");
    });
    stdout_of(
        cluster
            .helm("upgrade aliquot --reuse-values --set placement=spread")
            .arg(ld_preload_tests::repository().join("chart")),
    );
    admit(&cluster, &pod("p", json!({ "memory": "1Gi" }))).unwrap();
}

#[test]
#[ignore = "needs Docker, and the control plane from scripts/install-test-tools"]
fn a_mounted_certificate_is_swapped_with_no_restart() {
    let mut cluster = Cluster::without_chart(Kubernetes::Plain);
    let mount = |cluster: &Cluster, [certificate, key]: &[String; 2]| {
        let (metadata, files) = (
            json!({ "name": "own", "namespace": SYSTEM }),
            json!({ "tls.crt": certificate, "tls.key": key }),
        );
        cluster.apply(
            json!({ "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": files }),
        );
        cluster
            .webhooks
            .iter()
            .for_each(|it| _ = cluster.nodes[0].provide_volumes(&cluster.plane, &it.running.pod));
    };
    let [old, new] = [(); 2].map(|()| webhook_certificate());
    mount(&cluster, &old);
    cluster.install(json!({ "webhook": { "certificate": { "secretName": "own", "caBundle": old[0] } } }));
    let trust = |bundle: &str| {
        let mut webhooks = cluster.plane.get(CONFIGURATION)["webhooks"].take();
        let encoded = Value::from(BASE64_STANDARD.encode(bundle));
        webhooks
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .for_each(|it| it["clientConfig"]["caBundle"] = encoded.clone());
        cluster.plane.call("PATCH", CONFIGURATION, &json!({ "webhooks": webhooks })).unwrap();
    };

    while_pods_are_created(&cluster, || {
        trust(&format!("{}{}", old[0], new[0]));
        // A certificate with the wrong key must not replace the one that works.
        mount(&cluster, &[new[0].clone(), old[1].clone()]);
        wait_for_text("cannot use the certificate", || cluster.webhooks[0].running.main().log());
        mount(&cluster, &new);
        for webhook in &cluster.webhooks {
            wait_until("the new certificate", true, || new[0].contains(&served_certificate(webhook.port)));
        }
        trust(&new[0]);
        wait_until("a pod after the old one is distrusted", true, || {
            admit(&cluster, &pod("p", json!({ "memory": "1Gi" }))).is_ok()
        });
    });
}

#[test]
#[ignore = "needs Docker and openssl"]
fn the_webhook_runs_without_a_cluster_and_refuses_bad_requests() {
    let (dir, [port], [certificate, key]) =
        (tempfile::tempdir().unwrap(), free_ports(), webhook_certificate());
    std::fs::write(dir.path().join("crt"), certificate)
        .and_then(|()| std::fs::write(dir.path().join("key"), key))
        .unwrap();
    let mut run = docker(&format!(
        "run --detach --network host --user 0 --workdir /tls --volume {}:/tls",
        dir.path().display()
    ));
    run.args([aliquot_image(), "aliquot-webhook", "--image=a", "--tls-cert=crt", "--tls-key=key"]);
    let _webhook = Container::start(run.arg(format!("--listen=127.0.0.1:{port}")));
    let post = |body: String| {
        let request =
            http().post(format!("https://127.0.0.1:{port}/mutate")).content_type("application/json");
        request
            .send(body)
            .map(|mut it| (it.status().as_u16(), it.body_mut().read_to_string().unwrap()))
            .map_err(|it| it.to_string())
    };

    let review = creation_review(NAMESPACE, pod("p", json!({ "memory": "25%" })));
    let answer: Value =
        serde_json::from_str(&wait_for("the webhook", || post(review.to_string())).1).unwrap();
    let patch =
        String::from_utf8(BASE64_STANDARD.decode(text(&answer["response"]["patch"])).unwrap()).unwrap();
    assert!(patch.contains("aliquot-install") && !patch.contains("memory-mib"), "{patch}");
    for malformed in
        ["", "{\"request\":", "{}", &format!("{{\"request\":{{\"object\":{}", "[".repeat(100_000))]
    {
        assert!(matches!(post(malformed.into()).unwrap().0, 400 | 422), "{malformed:.20}");
    }

    // A request that declares too large a body is refused before any of the body is sent.
    let mut client = Command::new("openssl");
    client
        .args(["s_client", "-quiet", "-connect", &format!("127.0.0.1:{port}")])
        .stderr(std::process::Stdio::null());
    let mut client = Daemon(
        client.stdin(std::process::Stdio::piped()).stdout(std::process::Stdio::piped()).spawn().unwrap(),
    );
    write!(
        client.0.stdin.as_ref().unwrap(),
        "POST /mutate HTTP/1.1\r\nHost: a\r\nContent-Length: 99000000\r\n\r\n"
    )
    .unwrap();
    let mut status = [0; 12];
    client.0.stdout.as_mut().unwrap().read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 413");
}
