//! Converts the JSON of a review into `k8s-openapi` types. `server` calls it before any other part of
//! `parse`.
//!
//! The types ignore a field that they do not know, but they fail on a known field with an unexpected value,
//! which a newer Kubernetes could send. Such a field is left out of the typed object, so that it cannot block
//! the pod. The stored pod keeps the field, because `apply` edits the original JSON.

use aliquot_cluster::fields::without_unreadable_fields;
use k8s_openapi::Metadata;
use kube::api::ObjectMeta;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::refusal::Refusal;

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
