//! Runs `examples/kueue` against a real Kueue, the real scheduler and the chart in dra mode.
//!
//! Run it with `cargo run --example kueue -- CHART MANAGER`, where CHART is Kueue's Helm chart and MANAGER is a
//! static build of its manager. It is not a test, because the test tools include neither.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use cluster_tests::*;
use ld_preload_tests::stdout_of;
use serde_json::{Value, json};

/// Kueue's objects are under this path in the API.
const KUEUE: &str = "/apis/kueue.x-k8s.io/v1beta2";
/// Kueue's manager looks for a certificate in this folder.
const CERTIFICATES: &str = "/etc/kueue/metrics/certs";

fn main() {
    let [_, chart, manager] = &Vec::from_iter(std::env::args())[..] else {
        return eprintln!("usage: cargo run --example kueue -- CHART MANAGER");
    };
    let cluster = Cluster::sharing(&[("A", "48Gi"), ("A", "48Gi")], json!({}));
    cluster.kubectl("label node node-0 nvidia.com/gpu.present=true").unwrap();
    let kueue = start_kueue(&cluster, chart, manager);
    let apply = |manifest: String| {
        let with_log = |error| format!("{error}{}", kueue.log().lines().last().unwrap_or_default());
        wait_for("Kueue", || cluster.plane.kubectl("apply --filename -", &manifest).map_err(with_log))
    };
    apply(example("kueue/queues.yaml"));
    apply(example("kueue/workloads.yaml"));

    let charged = |queue: &str| {
        let usage =
            cluster.plane.get(&format!("{KUEUE}/clusterqueues/{queue}"))["status"]["flavorsUsage"][0].clone();
        let total = |name: &str| {
            items(&usage["resources"])
                .iter()
                .find(|used| used["name"] == name)
                .map(|used| used["total"].clone())
        };
        json!([total("aliquot.dev/memory-mib"), total("aliquot.dev/cores")])
    };
    let placed = |namespace: &str| {
        cluster
            .plane
            .list(&format!("/api/v1/namespaces/{namespace}/pods?fieldSelector=spec.nodeName%3Dnode-0"))
            .len()
    };
    wait_until("the Job's charge", json!(["20480", "50"]), || charged("research-guaranteed"));
    wait_until("the Deployment's charge", json!(["8192", "20"]), || charged("product-guaranteed"));
    wait_until("the pods", [2, 2], || ["research", "product"].map(placed));
    let workloads = cluster.plane.list(&format!("{KUEUE}/workloads"));
    assert!(workloads.iter().all(|workload| {
        workload["status"]["admission"]["podSetAssignments"][0]["topologyAssignment"].is_object()
    }));
    println!("A Job and a Deployment are charged once, admitted with a topology, and placed.");

    let job = |name: &str, namespace: &str, queue: &str, mib: u64| {
        let mut job = example_objects("kueue/workloads.yaml").remove(0);
        job["metadata"] =
            json!({ "name": name, "namespace": namespace, "labels": { "kueue.x-k8s.io/queue-name": queue } });
        job["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]["aliquot.dev/memory-mib"] =
            mib.into();
        apply(job.to_string())
    };
    job("borrower", "research", "borrowing", 20001);
    wait_until("the borrower's charge", json!(["40002", "50"]), || charged("research-borrowing"));
    job("owner", "product", "guaranteed", 15001);
    let is_suspended =
        || cluster.plane.get("/apis/batch/v1/namespaces/research/jobs/borrower")["spec"]["suspend"].take();
    wait_until("the borrower to be preempted", true, is_suspended);
    wait_until("the owner's charge", json!(["38194", "70"]), || charged("product-guaranteed"));
    println!("A team borrows idle quota, and its owner takes it back.");
}

/// Installs Kueue's types and webhooks, and starts its manager.
///
/// There is no pod network, so the manager listens on loopback, and the API server reaches it by URL.
fn start_kueue(cluster: &Cluster, chart: &str, manager: &str) -> Container {
    let (dir, [port]) = (cluster.plane.dir().join("kueue"), free_ports());
    let [certificate, key] = new_certificate("IP:127.0.0.1");
    let mut configuration = example_objects("kueue/configuration.yaml").remove(0);
    configuration["webhook"] = json!({ "host": "127.0.0.1", "port": port, "certDir": CERTIFICATES });
    configuration["health"] = json!({ "healthProbeBindAddress": "0" });
    configuration["metrics"] = json!({ "bindAddress": "0" });
    configuration["leaderElection"] = json!({ "leaderElect": false });
    configuration["internalCertManagement"] = json!({ "enable": false });
    configuration["featureGates"] = json!({ "VisibilityOnDemand": false });
    fs::create_dir(&dir).unwrap();
    for (name, contents) in
        [("tls.crt", &certificate), ("tls.key", &key), ("config", &configuration.to_string())]
    {
        fs::write(dir.join(name), contents).unwrap();
    }

    for mut object in yaml_objects(&stdout_of(cluster.helm("template kueue").arg(chart))) {
        if object["kind"] == "CustomResourceDefinition" {
            object["spec"]["conversion"] = Value::Null;
        } else if let Some(webhooks) = object["webhooks"].as_array_mut() {
            for webhook in webhooks {
                let url =
                    format!("https://127.0.0.1:{port}{}", text(&webhook["clientConfig"]["service"]["path"]));
                webhook["clientConfig"] =
                    json!({ "url": url, "caBundle": BASE64_STANDARD.encode(&certificate) });
            }
        } else {
            continue;
        }
        cluster.create("", object).unwrap();
    }
    wait_for("Kueue's types", || cluster.kubectl("get workloads.v1beta2.kueue.x-k8s.io"));
    // The manager runs in a container, because it looks for a certificate under /etc.
    let mut run = docker("run --detach --network host --user 0 --env KUBECONFIG=/kubeconfig");
    for (host, inside) in [
        (dir, CERTIFICATES),
        (fs::canonicalize(manager).unwrap(), "/manager"),
        (cluster.plane.kubeconfig(), "/kubeconfig"),
    ] {
        run.arg(format!("--volume={}:{inside}:ro", host.display()));
    }
    Container::start(run.args([aliquot_image(), "/manager", &format!("--config={CERTIFICATES}/config")]))
}
