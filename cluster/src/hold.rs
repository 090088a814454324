//! The record that reserves cards for one pod while preemption empties them. The webhook writes it in a pod
//! annotation, and the agent reads it there.

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

use crate::names::HOLD;
use crate::objects::annotation;

/// Reserves cards for a pending pod.
///
/// The webhook puts the hold on that pod and on the pods that it evicts. The agent sees it on the evicted
/// pods, and keeps pods of lower priority off the cards. Otherwise the evicted pods' replacements could take
/// the freed room first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hold {
    /// The cards are reserved for the pod with this UID.
    pub for_pod: String,
    /// That pod has this Kubernetes priority.
    pub priority: i64,
    /// The cards are on the node with this name.
    pub node: String,
    /// The cards have these UUIDs.
    pub cards: Vec<String>,
}

impl Hold {
    /// Returns the hold in a pod's annotations, or `None` if it is missing or malformed.
    #[doc(hidden)]
    pub fn from_metadata(pod: &ObjectMeta) -> Option<Self> {
        serde_json::from_str(annotation(pod, HOLD)?).ok()
    }
}
