//! The node's own object: the totals as extended resources, and the cards as an annotation.

use aliquot_cluster::json::{entries, quantity, string};
use aliquot_cluster::names::{CARDS, CORES, MEMORY_MIB, NODE_CARDS};
use aliquot_cluster::{Cache, Card, Room, api};
use aliquot_share::Uuid;
use k8s_openapi::api::core::v1::Node;
use kube::Client;
use kube::api::{Api, DynamicObject, Patch, PatchParams};
use kube::runtime::watcher::Config;
use serde_json::{Value, json};

use crate::options::Options;

const TOTALS: [&str; 3] = [MEMORY_MIB, CORES, CARDS];
const PAUSE_LABELS: [&str; 2] = ["nvidia.com/gpu.deploy.client", "nvidia.com/gpu.deploy.dcgm-exporter"];

#[derive(Clone, PartialEq)]
pub struct Digest {
    pub name: String,
    pub uid: String,
    pub cordoned: Vec<Uuid>,
    /// A device plugin's resource for whole or time-sliced cards.
    pub rival_resource: Option<String>,
    /// Whether the GPU operator wants NVML's clients to stop.
    pub is_paused: bool,
    cards: String,
    /// The capacity and the allocatable amount of each.
    totals: [[Option<u64>; 3]; 2],
}

pub struct OwnNode {
    nodes: Api<DynamicObject>,
    cache: Cache<Digest>,
}

impl OwnNode {
    pub async fn follow(client: &Client, options: &Options) -> Self {
        let (reads_hami, card_resource) = (options.compatibility, options.card_resource.clone());
        let digest = move |node: Value| {
            let (metadata, status) = (&node["metadata"], &node["status"]);
            let cordoned = string(&metadata["annotations"]["hami.io/device-cordon"]).split(',');
            let is_rival = |(key, amount): &(&str, &Value)| {
                (*key == card_resource
                    || key.starts_with("nvidia.com/gpu.")
                    || *key == "volcano.sh/vgpu-number")
                    && quantity(amount) > Some(0.0)
            };
            Some(Digest {
                name: string(&metadata["name"]).to_owned(),
                uid: string(&metadata["uid"]).to_owned(),
                cordoned: cordoned.filter(|_| reads_hami).filter_map(|uuid| uuid.parse().ok()).collect(),
                rival_resource: entries(&status["allocatable"]).find(is_rival).map(|(key, _)| key.to_owned()),
                is_paused: PAUSE_LABELS
                    .iter()
                    .any(|key| string(&metadata["labels"][key]).contains("paused-for-")),
                cards: string(&metadata["annotations"][NODE_CARDS]).to_owned(),
                totals: ["capacity", "allocatable"]
                    .map(|part| TOTALS.map(|key| quantity(&status[part][key]).map(|it| it as u64))),
            })
        };
        let own = Config::default().fields(&format!("metadata.name={}", options.node));
        Self {
            nodes: api::of::<Node>(client, None),
            cache: Cache::follow::<Node>(client, own, digest).filled().await,
        }
    }

    pub fn now(&self) -> Option<Digest> {
        self.cache.read().values().next().cloned()
    }

    pub async fn changed(&mut self) {
        self.cache.changed().await;
    }

    /// A kubelet that registers again zeroes the totals, and they are put back as soon as that is seen.
    pub async fn publish(&self, node: &Digest, cards: &[Card], total: Option<Room>) -> kube::Result<()> {
        let Room { memory_mib, cores, seats } = total.unwrap_or_default();
        let (annotation, totals) = (json!(cards).to_string(), [memory_mib, cores, seats]);
        let mut change = json!({});
        if node.cards != annotation && !(cards.is_empty() && node.cards.is_empty()) {
            change["metadata"]["annotations"][NODE_CARDS] = annotation.into();
        }
        if total.is_some() && node.totals != [totals.map(Some); 2] {
            let amounts = Value::from_iter(TOTALS.into_iter().zip(totals.map(|total| total.to_string())));
            change["status"] = json!({ "capacity": amounts, "allocatable": amounts });
        }
        if change != json!({}) {
            self.nodes.patch_status(&node.name, &PatchParams::default(), &Patch::Merge(change)).await?;
            log::info!("offering {} cards", cards.len());
        }
        Ok(())
    }
}
