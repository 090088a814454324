//! Creates a pod's volumes in the places where the kubelet keeps them. An `emptyDir` is a plain folder here.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::control_plane::ControlPlane;
use crate::json::{items, text};

/// Creates a volume, or brings its files up to date, and returns its folder.
pub fn provide(plane: &ControlPlane, kubelet_dir: &Path, pod: &Value, volume: &Value) -> PathBuf {
    if let Some(path) = volume["hostPath"]["path"].as_str() {
        if volume["hostPath"]["type"] == "DirectoryOrCreate" {
            fs::create_dir_all(path).unwrap();
        }
        return path.into();
    }
    let kind = if volume["emptyDir"].is_object() { "empty-dir" } else { "files" };
    let dir = kubelet_dir.join(format!(
        "pods/{}/volumes/kubernetes.io~{kind}/{}",
        text(&pod["metadata"]["uid"]),
        text(&volume["name"])
    ));
    fs::create_dir_all(&dir).unwrap();
    if kind == "empty-dir" {
        fs::set_permissions(&dir, Permissions::from_mode(0o777)).unwrap();
    } else {
        let sources = items(&volume["projected"]["sources"]).iter().chain([volume]);
        replace_files(&dir, sources.flat_map(|source| files_of(plane, pod, source)));
    }
    dir
}

/// Returns the field of a pod that a downward API `fieldRef` names.
pub fn field<'a>(pod: &'a Value, reference: &Value) -> &'a str {
    let path = text(&reference["fieldPath"]);
    match path.strip_prefix("metadata.annotations['").and_then(|rest| rest.strip_suffix("']")) {
        Some(key) => text(&pod["metadata"]["annotations"][key]),
        None => text(path.split('.').fold(pod, |part, key| &part[key])),
    }
}

/// Returns the name and contents of each file that one source of a volume provides.
fn files_of(plane: &ControlPlane, pod: &Value, source: &Value) -> Vec<(String, Vec<u8>)> {
    let in_namespace = format!("/api/v1/namespaces/{}", text(&pod["metadata"]["namespace"]));
    let mut files = Vec::new();
    for item in items(&source["downwardAPI"]["items"]) {
        files.push((text(&item["path"]).into(), field(pod, &item["fieldRef"]).into()));
    }
    if let Some(name) = source["secret"]["secretName"].as_str() {
        for (name, encoded) in
            plane.get(&format!("{in_namespace}/secrets/{name}"))["data"].as_object().unwrap()
        {
            files.push((name.clone(), BASE64_STANDARD.decode(text(encoded)).unwrap()));
        }
    }
    if source["configMap"]["name"] == "kube-root-ca.crt" {
        files.push(("ca.crt".into(), fs::read(plane.dir().join("certs/apiserver.crt")).unwrap()));
    }
    if let Some(name) = source["serviceAccountToken"]["path"].as_str() {
        let path =
            format!("{in_namespace}/serviceaccounts/{}/token", text(&pod["spec"]["serviceAccountName"]));
        let issued = plane.call("POST", &path, &json!({ "spec": { "expirationSeconds": 86400 } })).unwrap();
        files.push((name.into(), text(&issued["status"]["token"]).into()));
    }
    files
}

/// Replaces all of a volume's files at once, as the kubelet does, by switching the link `..data` to a new folder.
fn replace_files(dir: &Path, files: impl Iterator<Item = (String, Vec<u8>)>) {
    let version = format!("..{:x}", fastrand::u64(..));
    fs::create_dir(dir.join(&version)).unwrap();
    for (name, contents) in files {
        fs::write(dir.join(&version).join(&name), contents).unwrap();
        let _ = symlink(Path::new("..data").join(&name), dir.join(&name));
    }
    symlink(version, dir.join("..data_tmp")).unwrap();
    fs::rename(dir.join("..data_tmp"), dir.join("..data")).unwrap();
}
