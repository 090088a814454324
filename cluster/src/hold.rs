//! Cards that are being emptied for one pod.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::names::HOLD;

/// The webhook leaves this on a pod that it makes room for, and on those that it evicts. The agent sees it
/// on the latter and keeps pods of lower priority off the cards, or their replacements would take the room.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hold {
    /// The UID of the pod that is to have the room.
    pub for_pod: String,
    /// Its priority.
    pub priority: i64,
    /// Where the cards are.
    pub node: String,
    /// Their UUIDs.
    pub cards: Vec<String>,
}

impl Hold {
    /// The hold that a pod has a part in.
    pub fn of_pod(pod: &Value) -> Option<Self> {
        serde_json::from_str(pod["metadata"]["annotations"][HOLD].as_str()?).ok()
    }
}
