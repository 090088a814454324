//! Watches the node's own Node object, and trims it to the facts that the publisher in `modes` needs: what
//! other components have said about the cards, and what the agent itself last wrote.

use std::collections::BTreeMap;
use std::sync::Arc;

use aliquot_cluster::ObjectCache;
use aliquot_cluster::names::{CARDS, CORES, MEMORY_MIB, NODE_CARDS};
use aliquot_cluster::objects::{annotation, label, quantity};
use aliquot_cluster::view::{Viewed, Whole};
use aliquot_share::Uuid;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::runtime::watcher::Config;
use kube::{Api, Client, ResourceExt};

use crate::options::Options;

/// These extended resources hold the node's totals of memory, cores and seats, in that order.
pub const TOTAL_RESOURCES: [&str; 3] = [MEMORY_MIB, CORES, CARDS];

/// HAMi's annotation lists the UUIDs of cards that must get no new pods.
const CORDON_ANNOTATION: &str = "hami.io/device-cordon";
/// The GPU operator sets these labels to `paused-for-...` while it changes the driver or the MIG layout.
const PAUSE_LABELS: [&str; 2] = ["nvidia.com/gpu.deploy.client", "nvidia.com/gpu.deploy.dcgm-exporter"];

/// Describes the node's Node object.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeInfo {
    pub name: String,
    pub uid: String,
    /// The operator has cordoned these cards. The list is empty without `--compatibility`.
    pub cordoned_cards: Vec<Uuid>,
    /// A device plugin offers whole or time-sliced cards on this node, under this resource.
    pub device_plugin_resource: Option<String>,
    /// The GPU operator wants every client of NVML to stop.
    pub is_paused: bool,
    /// This is the text of the annotation that lists the offered cards. It is empty if there is none.
    pub cards_annotation: String,
    /// This is the node's capacity of each of the [`TOTAL_RESOURCES`].
    pub capacity: [Option<u64>; 3],
    /// This is the node's allocatable amount of each of the [`TOTAL_RESOURCES`].
    pub allocatable: [Option<u64>; 3],
}

/// Keeps a [`NodeInfo`] up to date.
pub struct NodeWatcher(ObjectCache<NodeInfo>);

impl NodeWatcher {
    /// Starts to watch the node, and waits for the API server's first answer.
    pub async fn start(client: &Client, options: &Options) -> Self {
        let reads_cordons = options.compatibility;
        let card_resource = options.card_resource.clone();
        let trim = move |node: Viewed<Whole<Node>>| {
            Some(NodeInfo::from_node(&node.view?.0, reads_cordons, &card_resource))
        };
        let own_node = Config::default().fields(&format!("metadata.name={}", options.node));
        Self(ObjectCache::watch(Api::all(client.clone()), own_node, trim).filled().await)
    }

    /// Returns the node's current state, or `None` if the cluster has no such node.
    pub fn latest(&self) -> Option<Arc<NodeInfo>> {
        self.0.all().first().cloned()
    }

    /// Waits until the node's state has changed.
    pub async fn changed(&mut self) {
        self.0.changed().await;
    }
}

impl NodeInfo {
    fn from_node(node: &Node, reads_cordons: bool, card_resource: &str) -> Self {
        let metadata = &node.metadata;
        let capacity = node.status.as_ref().and_then(|status| status.capacity.as_ref());
        let allocatable = node.status.as_ref().and_then(|status| status.allocatable.as_ref());
        let cordons = annotation(metadata, CORDON_ANNOTATION).filter(|_| reads_cordons).unwrap_or_default();
        let says_paused =
            |key: &&str| label(metadata, key).is_some_and(|value| value.contains("paused-for-"));
        Self {
            name: node.name_any(),
            uid: node.uid().unwrap_or_default(),
            cordoned_cards: cordons.split(',').filter_map(|uuid| uuid.parse().ok()).collect(),
            device_plugin_resource: allocatable
                .and_then(|amounts| device_plugin_resource(amounts, card_resource)),
            is_paused: PAUSE_LABELS.iter().any(says_paused),
            cards_annotation: annotation(metadata, NODE_CARDS).unwrap_or_default().to_owned(),
            capacity: totals(capacity),
            allocatable: totals(allocatable),
        }
    }
}

/// Returns the first resource under which NVIDIA's or Volcano's device plugin offers at least one card.
fn device_plugin_resource(allocatable: &BTreeMap<String, Quantity>, card_resource: &str) -> Option<String> {
    let is_for_cards = |name: &str| {
        name == card_resource || name.starts_with("nvidia.com/gpu.") || name == "volcano.sh/vgpu-number"
    };
    let (name, _) =
        allocatable.iter().find(|(name, amount)| is_for_cards(name) && quantity(amount) > Some(0.0))?;
    Some(name.clone())
}

fn totals(amounts: Option<&BTreeMap<String, Quantity>>) -> [Option<u64>; 3] {
    TOTAL_RESOURCES.map(|name| Some(quantity(amounts?.get(name)?)? as u64))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_device_plugin_counts_only_while_it_offers_whole_or_time_sliced_cards() {
        let found = |resource: &str, amount: &str| {
            let node =
                serde_json::from_value(json!({ "status": { "allocatable": { resource: amount } } })).unwrap();
            NodeInfo::from_node(&node, false, "nvidia.com/gpu").device_plugin_resource.is_some()
        };
        assert!(found("nvidia.com/gpu", "1"));
        assert!(found("nvidia.com/gpu.shared", "8"));
        assert!(found("volcano.sh/vgpu-number", "1k"));
        assert!(!found("nvidia.com/gpu", "0"));
        assert!(!found("nvidia.com/mig-1g.10gb", "7"));
    }
}
