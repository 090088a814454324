//! Plays the kubelet: starts a stored pod in Docker with exactly the volumes, user, command and CDI devices
//! that it names. It also plays the device plugin, for a container that asks for `nvidia.com/gpu`.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use ld_preload_tests::stdout_of;
use serde_json::{Value, json};

use crate::{Container, ControlPlane, Plugin, docker, items, text, volumes};

/// One node's folders on this machine.
pub struct Node {
    /// Its name in the cluster.
    pub name: String,
    /// It has the folders `kubelet`, `cdi`, `state` and `run`.
    pub root: PathBuf,
    /// In dra mode, once the agent has registered.
    pub plugin: Option<Plugin>,
}

/// A pod's containers, which are removed when it is dropped.
pub struct RunningPod {
    /// As it was started.
    pub pod: Value,
    /// What each init container printed.
    pub init_output: Vec<String>,
    containers: Vec<(String, Container)>,
}

impl RunningPod {
    /// The running container with this name.
    pub fn container(&self, name: &str) -> &Container {
        &self.containers.iter().find(|(known, _)| known == name).expect("the container is running").1
    }

    /// The last container.
    pub fn main(&self) -> &Container {
        &self.containers.last().expect("a container is running").1
    }
}

/// The API's path for a pod.
pub fn path_of(pod: &Value) -> String {
    format!(
        "/api/v1/namespaces/{}/pods/{}",
        text(&pod["metadata"]["namespace"]),
        text(&pod["metadata"]["name"])
    )
}

/// A pod's ResourceClaims.
pub fn claims_of(plane: &ControlPlane, pod: &Value) -> Vec<Value> {
    let claims =
        format!("/apis/resource.k8s.io/v1/namespaces/{}/resourceclaims", text(&pod["metadata"]["namespace"]));
    let statuses = items(&pod["status"]["resourceClaimStatuses"]).iter();
    statuses.map(|status| plane.get(&format!("{claims}/{}", text(&status["resourceClaimName"])))).collect()
}

impl Node {
    /// Starts a pod that is bound to it, and reports that it runs.
    pub fn start(&self, plane: &ControlPlane, pod: &Value) -> RunningPod {
        let (volumes, claims) = (self.provide_volumes(plane, pod), claims_of(plane, pod));
        let prepared =
            self.plugin.iter().filter(|_| !claims.is_empty()).flat_map(|it| it.prepare(&claims).unwrap());
        let devices: Vec<Value> = prepared.flat_map(Result::unwrap).collect();

        let mut running = RunningPod { pod: pod.clone(), containers: Vec::new(), init_output: Vec::new() };
        let mut status = json!({ "phase": "Running", "conditions": [{ "type": "Ready", "status": "True" }] });
        for (list, statuses) in
            [("initContainers", "initContainerStatuses"), ("containers", "containerStatuses")]
        {
            let mut reports = Vec::new();
            for container in items(&pod["spec"][list]) {
                let is_awaited = list == "initContainers" && container["restartPolicy"] != "Always";
                let mut run = docker(if is_awaited { "run --rm" } else { "run --detach" });
                confine(&mut run, pod, container);
                for mount in items(&container["volumeMounts"]) {
                    let mut source = volumes[text(&mount["name"])].clone();
                    source.extend(mount["subPath"].as_str());
                    bind(&mut run, &source, text(&mount["mountPath"]), mount["readOnly"] == true);
                }
                self.apply_cdi(&mut run, container, &devices);
                let mut words =
                    items(&container["command"]).iter().chain(items(&container["args"])).map(text);
                run.args([
                    "--entrypoint",
                    words.next().expect("it names its command"),
                    text(&container["image"]),
                ])
                .args(words);

                let mut report = json!({ "name": container["name"], "image": container["image"], "imageID": "", "ready": true, "restartCount": 0 });
                if is_awaited {
                    running.init_output.push(stdout_of(&mut run));
                    report["state"] = json!({ "terminated": { "exitCode": 0 } });
                } else {
                    let started = Container::start(&mut run);
                    (report["state"], report["containerID"]) =
                        (json!({ "running": {} }), format!("docker://{}", started.0).into());
                    running.containers.push((text(&container["name"]).to_owned(), started));
                }
                reports.push(report);
            }
            status[statuses] = reports.into();
        }
        plane.call("PATCH", &format!("{}/status", path_of(pod)), &json!({ "status": status })).unwrap();
        running
    }

    /// Makes a pod's volumes, or updates those that follow the API server.
    pub fn provide_volumes(&self, plane: &ControlPlane, pod: &Value) -> HashMap<String, PathBuf> {
        let provide = |it: &Value| {
            (text(&it["name"]).to_owned(), volumes::provide(plane, &self.root.join("kubelet"), pod, it))
        };
        items(&pod["spec"]["volumes"]).iter().map(provide).collect()
    }

    fn apply_cdi(&self, run: &mut Command, container: &Value, devices: &[Value]) {
        let is_named = |device: &&Value| {
            items(&container["resources"]["claims"])
                .iter()
                .any(|it| items(&device["requestNames"]).contains(&it["request"]))
        };
        let mut ids = Vec::from_iter(
            devices.iter().filter(is_named).flat_map(|it| items(&it["cdiDeviceIds"])).map(text),
        );
        ids.extend((container["resources"]["limits"]["nvidia.com/gpu"] == "1").then_some("nvidia.com/gpu=0"));
        for id in ids {
            let (kind, name) = id.split_once('=').unwrap();
            let files = fs::read_dir(self.root.join("cdi")).unwrap().flatten().map(|entry| entry.path());
            let specs = files.filter_map(|path| serde_json::from_slice::<Value>(&fs::read(path).ok()?).ok());
            let edits = specs.filter(|spec| spec["kind"] == kind).find_map(|spec| {
                let device = items(&spec["devices"]).iter().find(|device| device["name"] == name)?;
                Some([spec["containerEdits"].clone(), device["containerEdits"].clone()])
            });
            for edits in edits.unwrap_or_else(|| panic!("no CDI spec has {id}")) {
                run.args(items(&edits["env"]).iter().map(|variable| format!("--env={}", text(variable))));
                for mount in items(&edits["mounts"]) {
                    let is_read_only = items(&mount["options"]).contains(&"ro".into());
                    bind(
                        run,
                        Path::new(text(&mount["hostPath"])),
                        text(&mount["containerPath"]),
                        is_read_only,
                    );
                }
            }
        }
    }
}

fn confine(run: &mut Command, pod: &Value, container: &Value) {
    let spec = &pod["spec"];
    let security = |key: &str| container["securityContext"].get(key).unwrap_or(&spec["securityContext"][key]);
    let user = match security("runAsUser").as_u64() {
        Some(user) => user.to_string(),
        None => stdout_of(docker("image inspect --format {{.Config.User}}").arg(text(&container["image"])))
            .trim()
            .to_owned(),
    };
    let is_surely_not_root = user.split(':').next().unwrap().parse().is_ok_and(|id: u32| id != 0);
    assert!(
        is_surely_not_root || security("runAsNonRoot") != true,
        "a kubelet would refuse the user {user:?}"
    );

    run.args(["--user", &user, "--network", if spec["hostNetwork"] == true { "host" } else { "none" }]);
    run.args((spec["hostPID"] == true).then_some("--pid=host"));
    run.args((security("readOnlyRootFilesystem") == true).then_some("--read-only"));
    run.args((security("allowPrivilegeEscalation") == false).then_some("--security-opt=no-new-privileges"));
    for change in ["drop", "add"] {
        run.args(
            items(&security("capabilities")[change])
                .iter()
                .map(|name| format!("--cap-{change}={}", text(name))),
        );
    }
    for variable in items(&container["env"]) {
        let value = variable["value"]
            .as_str()
            .unwrap_or_else(|| volumes::field(pod, &variable["valueFrom"]["fieldRef"]));
        run.arg(format!("--env={}={value}", text(&variable["name"])));
    }
}

fn bind(run: &mut Command, source: &Path, target: &str, is_read_only: bool) {
    run.arg(format!("--mount=type=bind,source={},target={target},readonly={is_read_only}", source.display()));
}
