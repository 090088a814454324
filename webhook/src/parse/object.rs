//! Converts the JSON of a review into `k8s-openapi` types. `server` calls it before any other part of
//! `parse`.
//!
//! The types ignore a field that they do not know, but they fail on a known field with an unexpected value,
//! which a newer Kubernetes could send. Such a field is left out of the typed object, so that it cannot block
//! the pod. The stored pod keeps the field, because `apply` edits the original JSON.

use std::borrow::Cow;

use k8s_openapi::Metadata;
use kube::api::ObjectMeta;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::{Path, Segment};

use crate::refusal::Refusal;

/// Each unreadable field costs another pass over the object, so their number is limited.
const MAX_UNREADABLE_FIELDS: usize = 64;

/// Makes a typed object from the two parts of a `DynamicObject`: its metadata, and all its other fields.
pub fn read<K>(metadata: ObjectMeta, other_fields: &Value) -> Result<K, Refusal>
where
    K: Metadata<Ty = ObjectMeta> + DeserializeOwned,
{
    let mut object: K = without_unreadable_fields(other_fields)
        .map_err(|cause| Refusal::Malformed { kind: K::KIND, cause })?;
    *object.metadata_mut() = metadata;
    Ok(object)
}

/// Deserializes `json`, and treats each field that `T` cannot hold as absent.
pub fn without_unreadable_fields<T: DeserializeOwned>(json: &Value) -> Result<T, String> {
    let mut json = Cow::Borrowed(json);
    let mut removed = 0;
    loop {
        let error = match serde_path_to_error::deserialize(&*json) {
            Ok(object) => return Ok(object),
            Err(error) => error,
        };
        if removed == MAX_UNREADABLE_FIELDS || remove(json.to_mut(), error.path()).is_none() {
            return Err(format!("{:.200}", error.to_string()));
        }
        log::debug!("ignored an unreadable field: {error}");
        removed += 1;
    }
}

/// Removes the value at `path` and returns it. Returns `None` if the path is empty or leads nowhere.
fn remove(json: &mut Value, path: &Path) -> Option<Value> {
    let mut segments = path.iter();
    let last = segments.next_back()?;
    let parent = segments.try_fold(json, |value, segment| match segment {
        Segment::Map { key } => value.get_mut(key),
        Segment::Seq { index } => value.get_mut(index),
        _ => None,
    })?;
    match (parent, last) {
        (Value::Object(map), Segment::Map { key }) => map.remove(key),
        (Value::Array(list), Segment::Seq { index }) if *index < list.len() => Some(list.remove(*index)),
        _ => None,
    }
}
