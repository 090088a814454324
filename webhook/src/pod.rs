//! Reading and editing a pod as plain JSON. What has the wrong type counts as absent.

pub use aliquot_cluster::json::items;
use serde_json::{Map, Value, json};

/// The init container that aliquot adds.
pub const INSTALLER: &str = "aliquot-install";
pub const CONTAINER_LISTS: [&str; 2] = ["initContainers", "containers"];

pub const DEFAULT_SCHEDULER: &str = "default-scheduler";
/// The cards that NVIDIA's runtime gives a container.
pub const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";

/// A pod that a controller makes has only a prefix at this point.
pub fn name(pod: &Value) -> &str {
    ["name", "generateName"].into_iter().find_map(|key| pod["metadata"][key].as_str()).unwrap_or_default()
}

/// The name of a container, a volume or a mount.
pub fn name_of(item: &Value) -> &str {
    item["name"].as_str().unwrap_or_default()
}

pub fn keys(map: &Value) -> impl Iterator<Item = &str> {
    map.as_object().into_iter().flat_map(|map| map.keys().map(String::as_str))
}

/// The user's containers: init containers and sidecars first.
pub fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    CONTAINER_LISTS
        .into_iter()
        .flat_map(|list| items(&pod["spec"][list]))
        .filter(|it| name_of(it) != INSTALLER)
}

pub fn containers_mut(pod: &mut Value) -> impl Iterator<Item = &mut Value> {
    let spec = pod.get_mut("spec").and_then(Value::as_object_mut).into_iter().flatten();
    spec.filter(|(key, _)| CONTAINER_LISTS.contains(&key.as_str()))
        .filter_map(|(_, list)| list.as_array_mut())
        .flatten()
        .filter(|it| it.is_object() && name_of(it) != INSTALLER)
}

/// Whether it is an init container, and no sidecar.
pub fn runs_in_turn(pod: &Value, container: &Value) -> bool {
    container["restartPolicy"] != "Always"
        && items(&pod["spec"]["initContainers"]).iter().any(|it| name_of(it) == name_of(container))
}

pub fn priority(pod: &Value) -> i64 {
    pod["spec"]["priority"].as_i64().unwrap_or(0)
}

/// Kueue marks plain pods and the pods of its jobs with different keys, all in its domain.
pub fn is_managed_by_kueue(pod: &Value) -> bool {
    let marks = ["labels", "annotations"].into_iter().flat_map(|part| keys(&pod["metadata"][part]));
    let gates = items(&pod["spec"]["schedulingGates"]).iter().map(name_of);
    marks.chain(gates).any(|key| key.starts_with("kueue.x-k8s.io/"))
}

pub fn set_resource(container: &mut Value, name: &str, amount: u64) {
    for part in ["limits", "requests"] {
        map_at(container, &["resources", part]).insert(name.into(), amount.to_string().into());
    }
}

pub fn remove_resource(container: &mut Value, name: &str) {
    for part in ["/resources/limits", "/resources/requests"] {
        container.pointer_mut(part).and_then(Value::as_object_mut).map(|amounts| amounts.remove(name));
    }
}

pub fn set_variable(container: &mut Value, name: &str, value: &str) {
    let variable = json!({ "name": name, "value": value });
    if items(&container["env"]).iter().rfind(|it| name_of(it) == name) != Some(&variable) {
        remove_variable(container, name);
        list_at(container, "env").push(variable);
    }
}

pub fn remove_variable(container: &mut Value, name: &str) {
    remove_items(container, "env", |variable| name_of(variable) == name);
}

/// Takes items out of the list under `key`, if there is one.
pub fn remove_items(parent: &mut Value, key: &str, is_unwanted: impl Fn(&Value) -> bool) {
    if let Some(list) = parent.get_mut(key).and_then(Value::as_array_mut) {
        list.retain(|item| !is_unwanted(item));
    }
}

/// The text of a container's limit, or else of its request.
pub fn resource(container: &Value, name: &str) -> Option<String> {
    ["limits", "requests"].into_iter().find_map(|part| text(&container["resources"][part][name]))
}

/// A value as its author typed it, if it is there.
pub fn text(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        other => Some(other.to_string()),
    }
}

/// The map at `path`, made if need be.
pub fn map_at<'a>(root: &'a mut Value, path: &[&str]) -> &'a mut Map<String, Value> {
    fn as_map(value: &mut Value) -> &mut Map<String, Value> {
        if !value.is_object() {
            *value = Map::new().into();
        }
        value.as_object_mut().expect("it was just made a map")
    }
    path.iter().fold(as_map(root), |map, &key| as_map(map.entry(key).or_insert(Value::Null)))
}

/// The list under `key`, made if need be.
pub fn list_at<'a>(parent: &'a mut Value, key: &str) -> &'a mut Vec<Value> {
    let value = map_at(parent, &[]).entry(key).or_insert(Value::Null);
    if !value.is_array() {
        *value = Value::Array(Vec::new());
    }
    value.as_array_mut().expect("it was just made a list")
}
