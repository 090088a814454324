//! Calls the agent's Dynamic Resource Allocation (DRA) plugin as the kubelet does.
//!
//! The calls go through `grpcurl`, which uses Go's gRPC, with protocol definitions that are extracted from a real
//! kubelet. They therefore share no code with the agent's side.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use ld_preload_tests::tool;
use memchr::memmem;
use prost::Message;
use serde_json::{Value, json};

use crate::json::{items, text};
use crate::wait::wait_for;

const PLUGIN: &str = "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin";

/// Encodes protobuf's `FileDescriptorSet`.
///
/// A file's name is also field 1 of its descriptor, so this can encode the descriptor of an empty file too.
#[derive(Message)]
struct Files {
    #[prost(bytes = "vec", repeated, tag = "1")]
    files: Vec<Vec<u8>>,
}

/// Holds the definitions of the registration and DRA protocols.
///
/// A Go program embeds the descriptor of each protocol that it uses, either plain or gzipped, so they can be
/// found in the kubelet's binary. The kubelet is never run.
static DEFINITIONS: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let kubelet = fs::read(tool("conda/bin/kubelet")).unwrap();
    let name = b"staging/src/k8s.io/kubelet/pkg/apis/pluginregistration/v1/api.proto";
    // This descriptor starts with a tag, a length and its name, and ends with its syntax, `proto3`.
    let registration = &kubelet[memmem::find(&kubelet, name).unwrap() - 2..];
    let registration = &registration[..memmem::find(registration, b"\x06proto3").unwrap() + 7];

    let gzip_header = b"\x1f\x8b\x08\0\0\0\0\0\x02\xff";
    let inflate =
        |at: usize| miniz_oxide::inflate::decompress_to_vec(&kubelet[at + gzip_header.len()..]).ok();
    let is_dra = |file: &Vec<u8>| memmem::find(file, b"\x1ek8s.io.kubelet.pkg.apis.dra.v1\x1a").is_some();
    let dra = memmem::find_iter(&kubelet, gzip_header).filter_map(inflate).find(is_dra).unwrap();
    // The DRA descriptor imports this file only for options, so an empty file can replace it.
    let options =
        Files { files: vec![b"github.com/gogo/protobuf/gogoproto/gogo.proto".to_vec()] }.encode_to_vec();
    Files { files: vec![registration.to_vec(), options, dra] }.encode_to_vec()
});

/// Holds the connection to a registered DRA plugin.
pub struct Plugin {
    socket: PathBuf,
    definitions: PathBuf,
}

impl Plugin {
    /// Waits for a socket in the kubelet's folder, and registers the plugin that listens on it.
    pub fn register(kubelet_dir: &Path) -> Self {
        let definitions = kubelet_dir.join("definitions");
        fs::write(&definitions, &*DEFINITIONS).unwrap();
        wait_for("the agent to register", || {
            let mut sockets = fs::read_dir(kubelet_dir.join("plugins_registry")).unwrap().flatten();
            let plugin = Self {
                socket: sockets.next().ok_or("there is no socket")?.path(),
                definitions: definitions.clone(),
            };
            let info = plugin.call("pluginregistration.Registration/GetInfo", json!({}))?;
            assert_eq!(
                info,
                json!({ "type": "DRAPlugin", "name": "aliquot.dev", "supportedVersions": ["v1.DRAPlugin"] })
            );
            plugin.call(
                "pluginregistration.Registration/NotifyRegistrationStatus",
                json!({ "pluginRegistered": true }),
            )?;
            Ok(plugin)
        })
    }

    /// Prepares claims, and returns each claim's devices or its error. The outer error is for the whole call.
    pub fn prepare(&self, claims: &[Value]) -> Result<Vec<Result<Vec<Value>, String>>, String> {
        let devices = |answer: Value| items(&answer["devices"]).to_vec();
        Ok(self
            .call_with_claims("NodePrepareResources", claims)?
            .into_iter()
            .map(|answer| answer.map(devices))
            .collect())
    }

    /// Unprepares claims, and panics if any of them fails.
    pub fn unprepare(&self, claims: &[Value]) {
        self.call_with_claims("NodeUnprepareResources", claims)
            .unwrap()
            .into_iter()
            .for_each(|answer| _ = answer.unwrap());
    }

    /// Calls a method of the DRA protocol, and returns its answer for each claim, in order.
    fn call_with_claims(&self, method: &str, claims: &[Value]) -> Result<Vec<Result<Value, String>>, String> {
        let name = |claim: &Value| {
            Value::from_iter(["namespace", "name", "uid"].map(|key| (key, claim["metadata"][key].clone())))
        };
        let answers = self.call(
            &format!("{PLUGIN}/{method}"),
            json!({ "claims": Vec::from_iter(claims.iter().map(name)) }),
        )?;
        let answer = |claim: &Value| {
            let answer =
                answers["claims"].get(text(&claim["metadata"]["uid"])).expect("each claim is answered");
            answer["error"].as_str().map_or(Ok(answer.clone()), |error| Err(error.to_owned()))
        };
        Ok(claims.iter().map(answer).collect())
    }

    fn call(&self, method: &str, request: Value) -> Result<Value, String> {
        // The kubelet dials the bare path, and Go's gRPC escapes that into the authority.
        let path = self.socket.to_str().unwrap();
        let mut grpcurl = Command::new(tool("clients/bin/grpcurl"));
        grpcurl.args([
            "-plaintext",
            "-connect-timeout",
            "2",
            "-authority",
            &path.replace('/', "%2F"),
            "-protoset",
        ]);
        grpcurl.arg(&self.definitions).args(["-d", &request.to_string(), &format!("unix://{path}"), method]);
        let output = grpcurl.output().unwrap();
        serde_json::from_slice(&output.stdout).map_err(|_| String::from_utf8_lossy(&output.stderr).into())
    }
}
