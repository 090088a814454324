//! A cluster with the chart installed by Helm, its pods running under their own service accounts, and a
//! strict namespace for the tests' pods.

use std::fmt::Display;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::MutexGuard;

use ld_preload_tests::{Rig, repository, stdout_of, wall_clock_turn};
use serde_json::{Value, json};

use crate::kubelet::{claims_of, path_of};
use crate::service::Service;
use crate::*;

/// It enforces the `restricted` security standard.
pub const NAMESPACE: &str = "team";
/// The chart's.
pub const SYSTEM: &str = "aliquot-system";
/// The chart gives every node the same paths. Here nodes share a machine, so each puts its name in for this.
const ANY_NODE: &str = "ANY-NODE";

/// One of the chart's pods.
pub struct Server {
    /// Its containers.
    pub running: RunningPod,
    /// Where it listens, on loopback.
    pub port: u16,
}

/// Everything is stopped when it is dropped.
pub struct Cluster {
    /// Clear it to stop the webhook.
    pub webhooks: Vec<Server>,
    /// One for each node.
    pub agents: Vec<Server>,
    /// The first is called `node-0`.
    pub nodes: Vec<Node>,
    /// Kubernetes itself.
    pub plane: ControlPlane,
    service: Option<Service>,
    values: Value,
    _turn: MutexGuard<'static, ()>,
}

impl Cluster {
    /// With one node, whose agent is ready. `values` are the chart's, and by default give it one card of 16Gi.
    pub fn start(version: Kubernetes, values: Value) -> Self {
        let mut cluster = Self::without_chart(version);
        cluster.install(values);
        cluster.wait_until_ready(0);
        cluster
    }

    /// The same in dra mode, with these models and sizes of card.
    pub fn sharing(cards: &[(&str, &str)], mut values: Value) -> Self {
        values["mode"] = "dra".into();
        values["simulatedCards"] =
            cards.iter().map(|(model, size)| json!({ "model": model, "memory": size })).collect();
        Self::start(Kubernetes::Sharing, values)
    }

    /// With the namespaces, and nothing of aliquot's.
    pub fn without_chart(version: Kubernetes) -> Self {
        let turn = wall_clock_turn();
        aliquot_image();
        let plane = ControlPlane::start(version);
        for (name, level) in [(NAMESPACE, "restricted"), (SYSTEM, "privileged")] {
            let metadata = json!({ "name": name, "labels": { "pod-security.kubernetes.io/enforce": level } });
            plane.call("POST", "/api/v1/namespaces", &json!({ "metadata": metadata })).unwrap();
        }
        let (webhooks, agents, nodes) = Default::default();
        Self { webhooks, agents, nodes, plane, service: None, values: Value::Null, _turn: turn }
    }

    /// `helm WORDS`, about the chart's namespace.
    pub fn helm(&self, words: &str) -> Command {
        self.plane.client("clients/bin/helm", &format!("{words} --namespace {SYSTEM}"))
    }

    /// Installs the chart, adds a node, and returns once the API server is calling the webhook.
    pub fn install(&mut self, mut values: Value) {
        values["image"] = json!({ "repository": aliquot_image(), "tag": "latest" });
        values["paths"] = self.node_paths();
        values.as_object_mut().unwrap().entry("simulatedCards").or_insert(json!([{ "memory": "16Gi" }]));
        let file = self.plane.dir().join("values.json");
        fs::write(&file, values.to_string()).unwrap();
        stdout_of(self.helm("install aliquot").arg(repository().join("chart")).arg("--values").arg(file));
        self.start_chart(values);
    }

    /// Returns the chart's `paths`, which keep each node's folders inside the control plane's own.
    pub fn node_paths(&self) -> Value {
        let root = self.plane.dir().join(ANY_NODE);
        Value::from_iter(["kubelet", "cdi", "staticCdi", "state", "run"].map(|it| (it, json!(root.join(it)))))
    }

    /// Adds a node and starts the pods of a chart that Helm has installed with these values.
    pub fn start_chart(&mut self, values: Value) {
        self.values = values;
        let service = self.plane.get(&format!("/api/v1/namespaces/{SYSTEM}/services/aliquot-webhook"));
        self.service = Some(Service::listen(text(&service["spec"]["clusterIP"])));
        self.add_node();
        for pod in self.system_pods("aliquot-webhook", "", 2) {
            self.webhooks.push(self.start_server(&pod));
        }
        self.webhooks
            .iter()
            .for_each(|webhook| wait_until("the webhook", "ok\n", || webhook.fetch("/readyz")));
        self.route_to(self.webhooks.iter().map(|webhook| webhook.port));
        let probe = pod("probe", json!({ "memory": "1Gi" }));
        wait_for("the webhook to be called", || {
            let stored = self.create("--dry-run=server", &probe)?.remove(0);
            stored["metadata"]["annotations"]
                .get("policy.aliquot.dev/main")
                .map(drop)
                .ok_or("it is not".into())
        });
    }

    /// Sends the Service's new connections to the webhooks on these ports.
    pub fn route_to(&self, ports: impl IntoIterator<Item = u16>) {
        *self.service.as_ref().unwrap().endpoints.lock().unwrap() = ports.into_iter().collect();
    }

    /// Adds a node and starts its agent. In attach mode it has a device plugin that offers ten slices.
    pub fn add_node(&mut self) {
        let name = format!("node-{}", self.nodes.len());
        let mut capacity = json!({ "cpu": "64", "memory": "512Gi", "pods": "500" });
        if self.values["mode"] != "dra" {
            capacity["nvidia.com/gpu"] = "10".into();
        }
        let labels = json!({ "kubernetes.io/os": "linux", "kubernetes.io/hostname": name });
        let status = json!({ "capacity": capacity, "allocatable": capacity, "conditions": [{ "type": "Ready", "status": "True" }] });
        let node = json!({ "metadata": { "name": name, "labels": labels }, "status": status });
        self.plane.call("POST", "/api/v1/nodes", &node).unwrap();
        let root = self.plane.dir().join(&name);
        ["kubelet/plugins_registry", "kubelet/pods"]
            .iter()
            .for_each(|dir| fs::create_dir_all(root.join(dir)).unwrap());
        self.nodes.push(Node { name, root, plugin: None });
        let agent = self.start_agent(self.nodes.len() - 1, |_| {});
        self.agents.push(agent);
    }

    /// Kills a node's agent, does something, and starts the agent again from its pod as `edit` leaves that.
    pub fn restart_agent(&mut self, node: usize, edit: impl FnOnce(&mut Value)) {
        drop(self.agents.remove(node));
        let agent = self.start_agent(node, edit);
        self.agents.insert(node, agent);
        self.wait_until_ready(node);
    }

    /// Kills a replica of the webhook, and starts it again.
    pub fn restart_webhook(&mut self, replica: usize) {
        let name = self.webhooks.remove(replica).running.pod["metadata"]["name"].clone();
        let pod = self.plane.get(&format!("/api/v1/namespaces/{SYSTEM}/pods/{}", text(&name)));
        self.webhooks.insert(replica, self.start_server(&pod));
        wait_until("the webhook", "ok\n", || self.webhooks[replica].fetch("/readyz"));
        self.route_to(self.webhooks.iter().map(|webhook| webhook.port));
    }

    fn start_agent(&mut self, node: usize, edit: impl FnOnce(&mut Value)) -> Server {
        let mut pod = self.system_pods("aliquot-agent", &self.nodes[node].name, 1).remove(0);
        edit(&mut pod);
        let agent = self.start_server(&pod);
        if self.values["mode"] == "dra" {
            self.nodes[node].plugin = Some(Plugin::register(&self.nodes[node].root.join("kubelet")));
        }
        agent
    }

    /// Waits until a node's agent is ready, and every webhook knows its cards.
    pub fn wait_until_ready(&self, node: usize) {
        wait_until("the agent", "ok\n", || self.agents[node].fetch("/readyz"));
        wait_for("the cards to be known", || {
            self.create("--dry-run=server", pod("probe", json!({ "memory": "1%" })))
        });
    }

    /// Waits until `count` of the chart's pods are placed, on one node if that is named.
    pub fn system_pods(&self, name: &str, node: &str, count: usize) -> Vec<Value> {
        let placed =
            if node.is_empty() { "spec.nodeName!%3D".into() } else { format!("spec.nodeName%3D{node}") };
        let label = if name.contains("check") { "job-name" } else { "app.kubernetes.io/name" };
        let path =
            format!("/api/v1/namespaces/{SYSTEM}/pods?labelSelector={label}%3D{name}&fieldSelector={placed}");
        wait_for(name, || {
            Some(self.plane.list(&path)).filter(|pods| pods.len() == count).ok_or("too few pods".into())
        })
    }

    /// Starts one of the chart's pods. With no pod network, it listens on a port of loopback.
    pub fn start_server(&self, pod: &Value) -> Server {
        let ([port], node) = (free_ports(), self.node_of(pod));
        let mut pod: Value = serde_json::from_str(&pod.to_string().replace(ANY_NODE, &node.name)).unwrap();
        pod["spec"]["hostNetwork"] = true.into();
        let container = &mut pod["spec"]["containers"][0];
        container["args"] =
            [items(&container["args"]), &[format!("--listen=127.0.0.1:{port}").into()]].concat().into();
        let api = [("HOST", "127.0.0.1".to_owned()), ("PORT", self.plane.port.to_string())];
        let api =
            api.map(|(name, value)| json!({ "name": format!("KUBERNETES_SERVICE_{name}"), "value": value }));
        container["env"] = [items(&container["env"]), &api].concat().into();
        Server { running: node.start(&self.plane, &pod), port }
    }

    /// The node that a pod is bound to.
    pub fn node_of(&self, pod: &Value) -> &Node {
        self.nodes.iter().find(|node| pod["spec"]["nodeName"] == node.name).expect("the pod is bound")
    }

    /// The simulated cards of the first node.
    pub fn cards(&self) -> Rig {
        Rig::adopt(&self.machine_dir())
    }

    /// The folder of the first node's simulated machine.
    pub fn machine_dir(&self) -> PathBuf {
        text(&self.agents[0].running.pod["spec"]["initContainers"][0]["command"][3]).into()
    }

    /// `kubectl create FLAGS`. It gives the objects as the API server returned them.
    pub fn create(&self, flags: &str, manifest: impl Display) -> Result<Vec<Value>, String> {
        let (printed, _) = self
            .plane
            .kubectl(&format!("create --filename - --output json {flags}"), &manifest.to_string())?;
        let values = serde_json::Deserializer::from_str(&printed).into_iter::<Value>().map(Result::unwrap);
        Ok(values
            .flat_map(|it| if it["kind"] == "List" { items(&it["items"]).to_vec() } else { vec![it] })
            .collect())
    }

    /// `kubectl apply`, which must succeed. It gives the warnings.
    #[track_caller]
    pub fn apply(&self, manifest: impl Display) -> String {
        self.plane.kubectl("apply --filename -", &manifest.to_string()).unwrap().1
    }

    /// `kubectl WORDS`. It gives the output, or the complaint.
    pub fn kubectl(&self, words: &str) -> Result<String, String> {
        self.plane.kubectl(words, "").map(|(output, _)| output)
    }

    /// The tests' pods.
    pub fn pods(&self) -> Vec<Value> {
        self.plane.list(&format!("/api/v1/namespaces/{NAMESPACE}/pods"))
    }

    /// One of them.
    #[track_caller]
    pub fn pod(&self, name: &str) -> Value {
        self.plane.get(&format!("/api/v1/namespaces/{NAMESPACE}/pods/{name}"))
    }

    /// Waits for the scheduler to place a pod.
    #[track_caller]
    pub fn placed(&self, name: &str) -> Value {
        wait_for(&format!("{name} to be placed"), || {
            let pod = self.pod(name);
            if pod["spec"]["nodeName"].is_string() { Ok(pod) } else { Err(pod["status"].to_string()) }
        })
    }

    /// Waits for the scheduler to find no place for a pod that has its claim, and gives its reason.
    #[track_caller]
    pub fn unschedulable(&self, name: &str) -> String {
        wait_for(&format!("{name} to be unschedulable"), || {
            let pod = self.pod(name);
            assert!(pod["spec"]["nodeName"].is_null(), "{name} was placed");
            let condition = &pod["status"]["conditions"][0];
            let message = condition["message"].as_str().filter(|_| condition["reason"] == "Unschedulable");
            let is_about_room = |it: &&str| it.contains("Insufficient") || it.contains("cannot allocate");
            message.filter(is_about_room).map(str::to_owned).ok_or(condition.to_string())
        })
    }

    /// Waits for the scheduler to place a pod, and starts what the API server has stored.
    #[track_caller]
    pub fn run_pod(&self, name: &str) -> RunningPod {
        let pod = self.placed(name);
        self.node_of(&pod).start(&self.plane, &pod)
    }

    /// Stops a pod, unprepares its claims, and removes it.
    pub fn finish(&self, running: RunningPod) {
        let (pod, claims) = (running.pod.clone(), claims_of(&self.plane, &running.pod));
        drop(running);
        self.node_of(&pod).plugin.iter().for_each(|plugin| plugin.unprepare(&claims));
        self.remove(&pod);
    }

    /// Removes a pod at once.
    pub fn remove(&self, pod: &Value) {
        self.plane.call("DELETE", &path_of(pod), &json!({ "gracePeriodSeconds": 0 })).unwrap();
    }

    /// The claim of a pod that is placed.
    #[track_caller]
    pub fn claim(&self, name: &str) -> Value {
        claims_of(&self.plane, &self.placed(name)).remove(0)
    }

    /// The messages of aliquot's Events about an object.
    pub fn events(&self, name: &str) -> String {
        let events = self
            .plane
            .list(&format!("/api/v1/events?fieldSelector=source%3Daliquot,involvedObject.name%3D{name}"));
        events
            .iter()
            .map(|event| format!("{}: {}\n", text(&event["reason"]), text(&event["message"])))
            .collect()
    }
}

impl Server {
    /// The body at a path, or why there is none.
    pub fn fetch(&self, path: &str) -> String {
        let scheme =
            if self.running.pod["spec"]["containers"][0]["name"] == "webhook" { "https" } else { "http" };
        let response = http().get(format!("{scheme}://127.0.0.1:{}{path}", self.port)).call();
        response.and_then(|mut it| it.body_mut().read_to_string()).unwrap_or_else(|error| error.to_string())
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for server in self.webhooks.iter().chain(self.agents.iter().take(2)) {
            let log = server.running.main().log();
            if std::thread::panicking() {
                eprintln!("--- {}\n{log}", server.running.pod["metadata"]["name"]);
            } else {
                assert!(!log.contains("forbidden") && !log.contains("panicked"), "{log}");
            }
        }
    }
}
