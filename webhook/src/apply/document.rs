//! The JSON of a pod while it is being edited, and the patch that results.
//!
//! The webhook answers with the difference between the original and the edited JSON. A field that no edit
//! touches is not in that difference, so the API server keeps it as it was.

use json_patch::Patch;
use kube::api::ObjectMeta;
use serde_json::{Value, json};

/// Holds the parts of a pod that the webhook may change: its annotations, its labels and its spec.
pub struct PodDocument {
    original: Value,
    pub(super) edited: Value,
}

impl PodDocument {
    /// Starts from a pod's metadata, and from its spec exactly as the API server sent it.
    pub fn new(metadata: &ObjectMeta, spec: Option<Value>) -> Self {
        let mut original = json!({ "metadata": {} });
        for (key, map) in [("annotations", &metadata.annotations), ("labels", &metadata.labels)] {
            if let Some(map) = map {
                original["metadata"][key] = json!(map);
            }
        }
        if let Some(spec) = spec {
            original["spec"] = spec;
        }
        Self { edited: original.clone(), original }
    }

    /// Returns the JSON Patch that makes the edits. It is empty if they changed nothing.
    pub fn patch(&self) -> Patch {
        json_patch::diff(&self.original, &self.edited)
    }
}
