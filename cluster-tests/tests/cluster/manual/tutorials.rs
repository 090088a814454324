//! Runs the commands of the README's demo and of the two tutorials, taken from the pages themselves.

use std::collections::HashMap;
use std::fs;

use cluster_tests::{Cluster, Kubernetes, RunningPod, SYSTEM, docker, text};
use ld_preload_tests::{lock_timed_tests, release_binary, stdout_of, tool};
use serde_json::{Value, json};

use super::markdown::Page;
use super::terminal::Terminal;

#[test]
fn the_readme_shows_what_the_demo_prints() {
    let mut terminal = terminal_with_aliquot();
    let _lock = lock_timed_tests();
    terminal.follow(Page::read("README.md").blocks.iter().filter(|block| block.info.starts_with("console")));
}

#[test]
fn the_tutorial_works_as_written() {
    let mut terminal = terminal_with_aliquot();
    let _lock = lock_timed_tests();
    terminal.follow(&Page::read("docs/tutorial.md").blocks);
}

#[test]
#[ignore = "needs Docker, and the control plane, Helm and nvidia-smi from scripts/install-test-tools"]
fn the_kubernetes_tutorial_works_as_written() {
    let cluster = Cluster::without_chart(Kubernetes::Sharing);
    let dir = cluster.plane.dir().to_owned();
    fs::copy(cluster.plane.kubeconfig(), dir.join("reader")).unwrap();
    fs::write(dir.join("paths.json"), json!({ "paths": cluster.node_paths() }).to_string()).unwrap();
    let [helm, kubectl, nvidia_smi] =
        ["clients/bin/helm", "conda/bin/kubectl", "debian/usr/lib/nvidia/current/nvidia-smi"].map(tool);

    let mut kubelet = Kubelet { pods: HashMap::new(), cluster };
    let mut terminal = Terminal::open(|| kubelet.catch_up());
    // These are all the differences from a reader's shell. `helm install` moves the node's folders into a
    // temporary one, and `kubectl exec POD --` goes to Docker because there is no kubelet to serve it.
    terminal.run(&format!(
        r#"export KUBECONFIG={dir:?}/reader PROFILE=dev REGISTRY=aliquot-tests NVIDIA_SMI={nvidia_smi:?}
        helm() {{
            if [[ $1 == install ]]; then set -- "$@" --values {dir:?}/paths.json; fi
            HOME={dir:?} {helm:?} "$@"
        }}
        kubectl() {{
            if [[ $1 == exec && $3 == -- ]]; then
                id=$(kubectl get pod "$2" --output 'jsonpath={{.status.containerStatuses[0].containerID}}')
                docker exec "${{id#docker://}}" "${{@:4}}"
            else
                HOME={dir:?} {kubectl:?} "$@"
            fi
        }}
        kubectl config set-context --current --namespace default"#
    ));
    terminal.follow(&Page::read("docs/tutorial-kubernetes.md").blocks);
}

/// Opens a terminal with the release build of the command on its path.
fn terminal_with_aliquot() -> Terminal<'static> {
    let command = release_binary("aliquot");
    let mut terminal = Terminal::open(|| {});
    terminal.run(&format!("PATH={:?}:$PATH", command.parent().unwrap()));
    terminal
}

/// Does a kubelet's work in response to whatever the tutorial's commands have changed.
struct Kubelet {
    /// The reader's running pods, by name.
    pods: HashMap<String, RunningPod>,
    cluster: Cluster,
}

impl Kubelet {
    fn catch_up(&mut self) {
        let is_chart_installed = !self.list(SYSTEM, "services").is_empty();
        if is_chart_installed && self.cluster.nodes.is_empty() {
            self.cluster.start_chart(json!({ "mode": "dra" }));
            self.cluster.wait_until_ready(0);
        }
        for pod in self.list("default", "pods?fieldSelector=spec.nodeName!%3D") {
            let name = text(&pod["metadata"]["name"]);
            if pod["metadata"]["deletionTimestamp"].is_string() {
                self.cluster.finish(self.pods.remove(name).expect("the pod was started"));
            } else if !self.pods.contains_key(name) {
                self.pods.insert(name.into(), self.cluster.node_of(&pod).start(&self.cluster.plane, &pod));
            }
        }
        let jobs = "pods?labelSelector=job-name&fieldSelector=spec.nodeName!%3D,status.phase%3DPending";
        self.list(SYSTEM, jobs).iter().for_each(|pod| self.run_uninstall_check(pod));
    }

    fn run_uninstall_check(&mut self, pod: &Value) {
        let check = self.cluster.start_server(pod);
        let container = check.running.main();
        assert_eq!(stdout_of(docker("wait").arg(&container.0)), "0\n", "{}", container.log());
        // Helm now takes away the rights of the webhook and the agent, and deletes their pods.
        (self.cluster.webhooks, self.cluster.agents) = Default::default();
        let path = format!("/api/v1/namespaces/{SYSTEM}/pods/{}/status", text(&pod["metadata"]["name"]));
        let status = json!({ "status": { "phase": "Succeeded", "conditions": [] } });
        self.cluster.plane.call("PATCH", &path, &status).unwrap();
    }

    fn list(&self, namespace: &str, query: &str) -> Vec<Value> {
        self.cluster.plane.list(&format!("/api/v1/namespaces/{namespace}/{query}"))
    }
}
