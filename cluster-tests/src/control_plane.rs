//! etcd, kube-apiserver, kube-controller-manager and kube-scheduler as plain processes.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use ld_preload_tests::{stdout_of, tool};
use serde_json::{Value, json};

use crate::{items, wait_for};

const CONTROLLERS: &str = "serviceaccount,resourcequota,deployment,replicaset,daemonset,job,disruption,\
    garbagecollector,root-ca-cert-publisher";
/// Far above the defaults, so that neither is what a benchmark measures.
const CLIENT: &str = "--leader-elect=false --secure-port=0 --kube-api-qps=1000 --kube-api-burst=1000";

/// Which control plane to start.
#[derive(Clone, Copy, PartialEq)]
pub enum Kubernetes {
    /// The oldest that can be had, from 1.28 on.
    Oldest,
    /// 1.34 as it comes.
    Plain,
    /// 1.34 with consumable capacity.
    Sharing,
}

/// A process that is killed when dropped.
pub struct Daemon(pub Child);

impl Daemon {
    /// Starts a command with its output in a file.
    pub fn start(command: &mut Command, log: &Path) -> Self {
        let log = File::create(log).unwrap();
        Self(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Everything is stopped when it is dropped.
pub struct ControlPlane {
    processes: Vec<(&'static str, Daemon)>,
    dir: tempfile::TempDir,
    version: Kubernetes,
    /// The API server's.
    pub port: u16,
}

/// Ports that nothing on loopback is using.
pub fn free_ports<const N: usize>() -> [u16; N] {
    [(); N]
        .map(|()| TcpListener::bind("127.0.0.1:0").unwrap())
        .map(|listener| listener.local_addr().unwrap().port())
}

/// A client for servers on loopback, whose certificates the tests have no use for.
pub fn http() -> &'static ureq::Agent {
    static AGENT: LazyLock<ureq::Agent> = LazyLock::new(|| {
        #[expect(deprecated, reason = "the workspace builds no other provider")]
        let crypto = rustls::crypto::ring::default_provider().into();
        let tls = ureq::tls::TlsConfig::builder()
            .unversioned_rustls_crypto_provider(crypto)
            .disable_verification(true)
            .build();
        let config = ureq::Agent::config_builder().tls_config(tls).proxy(None).http_status_as_error(false);
        config.max_idle_connections(64).max_idle_connections_per_host(32).build().into()
    });
    &AGENT
}

impl ControlPlane {
    /// Returns once the API server is ready.
    pub fn start(version: Kubernetes) -> Self {
        let [etcd, peer, port] = free_ports();
        let mut plane = Self { dir: tempfile::tempdir().unwrap(), processes: Vec::new(), version, port };
        let users = [("admin", "system:masters"), ("system:kube-controller-manager", "system:authenticated")];
        let cluster =
            json!({ "server": format!("https://127.0.0.1:{port}"), "insecure-skip-tls-verify": true });
        for (user, _) in users {
            let kubeconfig = json!({
                "apiVersion": "v1", "kind": "Config", "current-context": "test",
                "clusters": [{ "name": "test", "cluster": cluster }],
                "users": [{ "name": "test", "user": { "token": user } }],
                "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test", "namespace": crate::NAMESPACE } }],
            });
            fs::write(plane.dir().join(user.replace(':', "-")), kubeconfig.to_string()).unwrap();
        }
        let tokens = users.map(|(user, group)| format!("{user},{user},{user},{group}\n")).concat();
        fs::write(plane.dir().join("tokens"), tokens).unwrap();
        stdout_of(Command::new("openssl").args(["genrsa", "-out", "accounts.key"]).current_dir(plane.dir()));

        plane.spawn(
            "etcd",
            &format!(
                "--data-dir=etcd --unsafe-no-fsync --listen-peer-urls=http://127.0.0.1:{peer} \
             --listen-client-urls=http://127.0.0.1:{etcd} --advertise-client-urls=http://127.0.0.1:{etcd}"
            ),
        );
        // Services get loopback addresses, so that the API server reaches the webhook as in any cluster.
        let services = format!("127.{}.{}.0/24", fastrand::u8(1..255), fastrand::u8(..));
        plane.spawn("kube-apiserver", &format!(
            "--etcd-servers=http://127.0.0.1:{etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 \
             --secure-port={port} --cert-dir=certs --token-auth-file=tokens --authorization-mode=RBAC \
             --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
             --service-account-issuer=https://127.0.0.1 --service-cluster-ip-range={services} --allow-privileged \
             --endpoint-reconciler-type=none --disable-admission-plugins=TaintNodesByCondition"
        ));
        wait_for("the API server", || {
            plane.call("GET", "/readyz", &Value::Null).map_err(|it| it + &plane.log("kube-apiserver"))
        });

        let claims = if version == Kubernetes::Oldest { "" } else { ",resource-claim-controller" };
        plane.spawn(
            "kube-controller-manager",
            &format!(
                "--kubeconfig=system-kube-controller-manager {CLIENT} --use-service-account-credentials \
             --root-ca-file=certs/apiserver.crt --controllers={CONTROLLERS}{claims}"
            ),
        );
        plane.spawn("kube-scheduler", &format!("--kubeconfig=admin {CLIENT}"));
        plane
    }

    /// Starts the scheduler again, with these profiles.
    pub fn configure_scheduler(&mut self, configuration: &str) {
        let client = "clientConnection: {kubeconfig: admin, qps: 1000, burst: 1000}";
        fs::write(self.dir().join("scheduler.yaml"), format!("{configuration}\n{client}\n")).unwrap();
        self.processes.retain(|(name, _)| *name != "kube-scheduler");
        self.spawn("kube-scheduler", "--config=scheduler.yaml --leader-elect=false --secure-port=0");
    }

    /// A folder that lasts as long as it does.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// The administrator's kubeconfig.
    pub fn kubeconfig(&self) -> PathBuf {
        self.dir().join("admin")
    }

    /// What one of its programs has printed.
    pub fn log(&self, program: &str) -> String {
        fs::read_to_string(self.dir().join(format!("{program}.log"))).unwrap_or_default()
    }

    /// `PROGRAM WORDS`, for a program from the test tools that finds this cluster in its environment.
    pub fn client(&self, program: &str, words: &str) -> Command {
        let mut command = Command::new(tool(program));
        command.args(words.split_whitespace()).env("KUBECONFIG", self.kubeconfig()).env("HOME", self.dir());
        command
    }

    /// Runs `kubectl WORDS` on `input`, and gives its output and its warnings, or its complaint.
    pub fn kubectl(&self, words: &str, input: &str) -> Result<(String, String), String> {
        let mut command = self.client("conda/bin/kubectl", words);
        let mut kubectl =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        // If it has failed already, its output says why.
        let _ = kubectl.stdin.take().unwrap().write_all(input.as_bytes());
        let output = kubectl.wait_with_output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        if output.status.success() { Ok((stdout, stderr)) } else { Err(stderr) }
    }

    /// A request as the administrator, for where `kubectl` would be too slow. A PATCH is a merge patch.
    pub fn call(&self, method: &str, path: &str, body: &Value) -> Result<Value, String> {
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(format!("https://127.0.0.1:{}{path}", self.port))
            .header("Authorization", "Bearer admin")
            .header(
                "Content-Type",
                if method == "PATCH" { "application/merge-patch+json" } else { "application/json" },
            );
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let mut response = http().run(request.body(body).unwrap()).map_err(|error| error.to_string())?;
        let answer = response.body_mut().with_config().limit(u64::MAX).read_to_string().unwrap();
        if response.status().is_success() {
            Ok(serde_json::from_str(&answer).unwrap_or_default())
        } else {
            Err(answer)
        }
    }

    /// The object at a path.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.call("GET", path, &Value::Null).unwrap()
    }

    /// The objects at a path.
    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        items(&self.get(path)["items"]).to_vec()
    }

    fn spawn(&mut self, program: &'static str, flags: &str) {
        let is_oldest = self.version == Kubernetes::Oldest && program != "etcd";
        let mut command =
            Command::new(tool(if is_oldest { "oldest-kubernetes/bin" } else { "conda/bin" }).join(program));
        command.args(flags.split_whitespace()).current_dir(self.dir());
        if self.version == Kubernetes::Sharing && program != "etcd" {
            command.arg("--feature-gates=DRAConsumableCapacity=true");
        }
        self.processes
            .push((program, Daemon::start(&mut command, &self.dir().join(format!("{program}.log")))));
    }
}
