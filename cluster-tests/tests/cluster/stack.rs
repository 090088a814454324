//! The examples for vLLM, KEDA, llm-d, Kubeflow, Kueue and AICR get their shares. Those systems do not run here, so
//! each scenario creates the pods that its system would create.

use std::thread::sleep;
use std::time::Duration;

use cluster_tests::*;
use ld_preload_tests::*;
use serde_json::{Value, json};

use crate::helpers::{cards_of, helm};

#[test]
#[ignore = "needs Docker, and the control plane, Prometheus and nvidia-smi from scripts/install-test-tools"]
fn the_examples_for_other_systems_get_their_shares() {
    let cluster = Cluster::sharing(&[("A", "48Gi"), ("A", "48Gi")], json!({}));
    cluster.kubectl("label namespace team pod-security.kubernetes.io/enforce-").unwrap();
    two_models_share_a_card(&cluster);
    kedas_query_keeps_rising_where_utilisation_is_flat(&cluster);
    llm_d_and_kubeflow_pods_are_admitted(&cluster);
    kueues_pods_have_one_exact_request_and_are_charged_once(&cluster);
    a_share_that_a_later_webhook_adds_is_seen(&cluster);
}

/// Starts the one pod of a Deployment, with the tests' image instead of its own.
fn run_replica(cluster: &Cluster, app: &str) -> RunningPod {
    let find = || cluster.pods().into_iter().find(|pod| pod["metadata"]["labels"]["app"] == app);
    let mut pod = cluster.placed(text(&wait_for(app, || find().ok_or(String::new()))["metadata"]["name"]));
    let container = &mut pod["spec"]["containers"][0];
    (container["image"], container["command"]) = (workload_image().into(), json!(["sleep", "infinity"]));
    cluster.node_of(&pod).start(&cluster.plane, &pod)
}

fn two_models_share_a_card(cluster: &Cluster) {
    cluster.apply(example("vllm.yaml"));
    let pods = ["chat", "draft"].map(|app| run_replica(cluster, app));
    assert_eq!(pods.each_ref().map(|pod| pod.main().nvidia_smi("gpu=memory.total")), ["24576\n", "4096\n"]);
    let [chat, draft] = pods.each_ref().map(|it| cards_of(cluster, text(&it.pod["metadata"]["name"])));
    assert_eq!(chat, draft);
}

fn kedas_query_keeps_rising_where_utilisation_is_flat(cluster: &Cluster) {
    let (prometheus, objects) = (Prometheus::start(cluster), example_objects("keda.yaml"));
    cluster.apply(&objects[0]);
    let worker = run_replica(cluster, "worker");
    let mut probe = Probe::start(&mut worker.main().exec("", "probe")).with_context();
    let trigger = &objects[1]["spec"]["triggers"][0]["metadata"];
    let (query, threshold) =
        (text(&trigger["query"]).replace("2m", "3s"), text(&trigger["threshold"]).parse().unwrap());

    prometheus.query(&query);
    // Each step adds a thread with a request every 50 ms, for 8%, 18% and 48% of the card in all.
    let [light, near, over] = [4000, 5000, 15000].map(|microseconds| {
        probe.ok(&format!("spin-kernel {microseconds} 1 50000"));
        sleep(Duration::from_secs(4));
        let [load] = prometheus.query(&query)[..] else {
            panic!("KEDA needs a query with exactly one result")
        };
        let busy = prometheus
            .query("rate(aliquot_container_busy_seconds_total{workload='Deployment/worker'}[3s])")[0];
        println!("busy {busy:.2}, busy or throttled {load:.2}");
        (busy, load)
    });
    assert!(light.1 < near.1 && light.1 < threshold && over.1 > threshold);
    assert!(over.0 < 0.26 && over.1 - near.1 > 2.0 * (over.0 - near.0));
}

/// Admits a pod with these annotations and resources, and returns the policy that the webhook gives it.
fn policy_of(cluster: &Cluster, annotations: &Value, resources: &Value) -> Value {
    let mut pod = pod("p", annotations.clone());
    pod["spec"]["containers"][0]["resources"] = resources.clone();
    let stored = cluster.create("--dry-run=server", pod).unwrap().remove(0);
    let limits = stored["spec"]["containers"][0]["resources"]["limits"].as_object().unwrap();
    assert_eq!(Vec::from_iter(limits.keys().filter(|name| name.contains("gpu"))), ["aliquot.dev/gpu"]);
    serde_json::from_str(text(&stored["metadata"]["annotations"]["policy.aliquot.dev/main"])).unwrap()
}

fn share(memory: &str, cores: &str) -> Value {
    json!({ "version": 1, "memory": memory, "cores": cores })
}

fn llm_d_and_kubeflow_pods_are_admitted(cluster: &Cluster) {
    let (values, card) =
        (&example_objects("llm-d-values.yaml")[0], json!({ "limits": { "nvidia.com/gpu": 1 } }));
    assert_eq!(policy_of(cluster, &values["decode"]["podAnnotations"], &card), share("24Gi", "50%"));
    let job = &example_objects("kubeflow/train-job.yaml")[0];
    assert_eq!(
        policy_of(cluster, &json!({}), &job["spec"]["trainer"]["resourcesPerNode"]),
        share("12Gi", "50%")
    );
}

fn kueues_pods_have_one_exact_request_and_are_charged_once(cluster: &Cluster) {
    let [job, deployment] = &example_objects("kueue/workloads.yaml")[..] else { panic!() };
    for (workload, charged) in [(job, ["10240", "25"]), (deployment, ["4096", "10"])] {
        let mut pod = workload["spec"]["template"].clone();
        (pod["apiVersion"], pod["kind"]) = (json!("v1"), json!("Pod"));
        (pod["metadata"]["name"], pod["metadata"]["labels"]) =
            (workload["metadata"]["name"].clone(), workload["metadata"]["labels"].clone());
        let stored = cluster.create("", &pod).unwrap().remove(0);
        let requests = &stored["spec"]["containers"][0]["resources"]["requests"];
        assert_eq!([&requests["aliquot.dev/memory-mib"], &requests["aliquot.dev/cores"]], charged);
        let claim = cluster.claim(text(&stored["metadata"]["name"]));
        assert!(
            matches!(items(&claim["spec"]["devices"]["requests"]), [only] if only["exactly"].is_object())
        );
    }
}

/// The webhook is registered twice, to run before and after other webhooks. Deleting the first registration imitates a
/// pod that only got its annotation from one of those.
fn a_share_that_a_later_webhook_adds_is_seen(cluster: &Cluster) {
    cluster.kubectl("delete mutatingwebhookconfiguration aliquot-webhook").unwrap();
    let mistyped = pod("p", json!({ "memory": "4096" }));
    wait_for_text("late.pods", || cluster.create("--dry-run=server", &mistyped).unwrap_err());
    let sizes = example_objects("kubeflow/notebook-sizes.yaml");
    let policies = sizes.iter().map(|size| policy_of(cluster, &size["spec"]["annotations"], &json!({})));
    assert_eq!(Vec::from_iter(policies), [share("4Gi", "10%"), share("16Gi", "40%")]);
}

#[test]
#[ignore = "needs Helm from scripts/install-test-tools"]
fn aicrs_values_and_scheduling_paths_reach_the_charts_pods() {
    let entry = &example_objects("aicr/registry.yaml")[0]["components"][0];
    let mut helm = helm("template --kube-version 1.34.0");
    helm.arg("--values").arg(repository().join("examples/aicr/components/aliquot/values.yaml"));
    for (pool, paths) in entry["nodeScheduling"].as_object().unwrap() {
        helm.arg(format!("--set={}.pool={pool}", text(&paths["nodeSelectorPaths"][0])));
        helm.arg(format!("--set={}[0].key={pool}", text(&paths["tolerationPaths"][0])));
    }
    let rendered = yaml_objects(&stdout_of(&mut helm));
    let of_kind =
        |kind: &str| rendered.iter().find(|it| it["kind"] == kind).unwrap_or_else(|| panic!("no {kind}"));
    for (kind, pool) in [("Deployment", "system"), ("DaemonSet", "accelerated")] {
        let spec = &of_kind(kind)["spec"]["template"]["spec"];
        assert_eq!([&spec["nodeSelector"]["pool"], &spec["tolerations"][0]["key"]], [pool; 2]);
    }
    assert_eq!(of_kind("ServiceMonitor")["spec"]["endpoints"][0]["honorLabels"], true);
    assert_eq!(
        of_kind("Deployment")["metadata"]["labels"]["app.kubernetes.io/version"],
        entry["helm"]["defaultVersion"]
    );
}
