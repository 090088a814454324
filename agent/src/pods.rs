//! The node's pods, and what the scheduler has booked for them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use aliquot_cluster::json::{entries, items, string};
use aliquot_cluster::names::{CHARGED_AS, POD_CLAIM, POLICY_PREFIX, TEMPLATE_LABEL};
use aliquot_cluster::{Booking, Cache, Hold, Room, Tenant, api};
use aliquot_share::{Share, Uuid, policy};
use anyhow::{Context, Result};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::Client;
use kube::runtime::watcher::Config;
use parking_lot::Mutex;
use serde_json::Value;

/// A pod that has not finished.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    /// Such as `Deployment/web`.
    pub workload: String,
    /// Whether evicting it would only bring it back to this node.
    pub belongs_to_node: bool,
    /// Each tenant's present share.
    pub shares: BTreeMap<String, Share>,
    /// What it was admitted with.
    pub booking: Option<Booking>,
    pub hold: Option<Hold>,
    /// The usable MiB of the card as whose part it is charged to the node, or 0.
    pub charged_as: u64,
    pub is_terminating: bool,
    pub has_claim: bool,
    /// Once the claim controller has made it.
    pub claim_name: Option<String>,
    /// The name of each started container, by the runtime's ID.
    pub containers: BTreeMap<String, String>,
    /// Those that have ended for good.
    pub ended: Vec<String>,
}

/// What is booked for one pod's claim.
#[derive(Clone, Debug)]
pub struct Allotment {
    pub claim_uid: String,
    /// In the order of the pod's slots.
    pub cards: Vec<(Uuid, Room)>,
}

pub struct Pods {
    pub cache: Cache<Arc<Pod>>,
    /// By the pod's UID. An allocation never changes, so it is asked for once.
    pub allotments: Mutex<HashMap<String, Arc<Allotment>>>,
}

impl Pods {
    pub fn follow(client: &Client, node: &str) -> Self {
        let here = Config::default().fields(&format!("spec.nodeName={node}"));
        let cache = Cache::follow::<core::Pod>(client, here, |pod| Pod::from_json(&pod).map(Arc::new));
        Self { cache, allotments: Mutex::default() }
    }

    pub fn all(&self) -> Vec<Arc<Pod>> {
        self.cache.read().values().cloned().collect()
    }

    /// Reads the claims of new pods, and forgets those of pods that are gone.
    pub async fn update_allotments(&self, client: &Client) -> Result<()> {
        let pods = self.all();
        self.allotments.lock().retain(|uid, _| pods.iter().any(|pod| pod.uid == *uid));
        let mut outcome = Ok(());
        for pod in pods {
            let is_new = !self.allotments.lock().contains_key(&pod.uid);
            let Some(name) = pod.claim_name.as_ref().filter(|_| is_new) else { continue };
            match api::get(&api::of::<ResourceClaim>(client, Some(&pod.namespace)), name).await {
                Ok(claim) => {
                    let allotment =
                        claim.map(|claim| Allotment::of(&claim)).filter(|it| !it.cards.is_empty());
                    self.allotments.lock().extend(allotment.map(|it| (pod.uid.clone(), Arc::new(it))));
                }
                Err(error) => {
                    outcome =
                        Err(error).with_context(|| format!("cannot read the claim {}/{name}", pod.namespace))
                }
            }
        }
        outcome
    }

    /// What is booked on a card in all.
    pub fn booked_on(&self, card: Uuid) -> Room {
        let allotments = self.allotments.lock();
        allotments.values().flat_map(|it| &it.cards).filter(|it| it.0 == card).map(|it| it.1).sum()
    }
}

impl Allotment {
    pub fn of(claim: &Value) -> Self {
        // An alternative's name follows its request's.
        let in_slot = |slot| {
            let request = aliquot_cluster::names::card_request(slot);
            let is_its = |result: &Value| string(&result["request"]).split('/').next() == Some(&request);
            let (result, room) = Room::allocated(claim).find(|(result, _)| is_its(result))?;
            Some((string(&result["device"]).parse().ok()?, room))
        };
        Self {
            claim_uid: string(&claim["metadata"]["uid"]).to_owned(),
            cards: (0..).map_while(in_slot).collect(),
        }
    }

    /// Whether this is one of a tenant's cards.
    pub fn gives(&self, tenant: Option<&Tenant>, card: Uuid) -> bool {
        (0..)
            .zip(&self.cards)
            .any(|(slot, &(uuid, _))| uuid == card && tenant.is_some_and(|it| it.slots().contains(&slot)))
    }
}

impl Pod {
    fn from_json(pod: &Value) -> Option<Self> {
        let (metadata, status) = (&pod["metadata"], &pod["status"]);
        if ["Succeeded", "Failed"].contains(&string(&status["phase"])) {
            return None;
        }
        let share = |(key, text): (&str, &Value)| {
            Some((key.strip_prefix(POLICY_PREFIX)?.to_owned(), policy::decode(string(text).as_bytes()).ok()?))
        };
        let lists = ["initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses"];
        let started = |container: &Value| {
            let (_runtime, id) = container["containerID"].as_str()?.split_once("://")?;
            Some((id.to_owned(), string(&container["name"]).to_owned()))
        };
        let is_sidecar = |name: &Value| {
            items(&pod["spec"]["initContainers"])
                .iter()
                .any(|it| it["name"] == *name && it["restartPolicy"] == "Always")
        };
        let is_done = |it: &&Value| it["state"]["terminated"]["exitCode"] == 0 && !is_sidecar(&it["name"]);
        let claim = items(&status["resourceClaimStatuses"]).iter().find(|claim| claim["name"] == POD_CLAIM);
        let owner = items(&metadata["ownerReferences"]).iter().find(|owner| owner["controller"] == true);
        Some(Self {
            uid: string(&metadata["uid"]).to_owned(),
            namespace: string(&metadata["namespace"]).to_owned(),
            name: string(&metadata["name"]).to_owned(),
            workload: workload(metadata, owner),
            belongs_to_node: owner
                .is_some_and(|owner| ["DaemonSet", "Node"].contains(&string(&owner["kind"]))),
            shares: entries(&metadata["annotations"]).filter_map(share).collect(),
            booking: Booking::of_pod(pod),
            hold: Hold::of_pod(pod),
            charged_as: string(&metadata["annotations"][CHARGED_AS]).parse().unwrap_or(0),
            is_terminating: !metadata["deletionTimestamp"].is_null(),
            has_claim: metadata["labels"].get(TEMPLATE_LABEL).is_some(),
            claim_name: claim.and_then(|claim| claim["resourceClaimName"].as_str()).map(str::to_owned),
            containers: lists.iter().flat_map(|list| items(&status[list])).filter_map(started).collect(),
            ended: items(&status[lists[0]])
                .iter()
                .filter(is_done)
                .map(|it| string(&it["name"]).into())
                .collect(),
        })
    }
}

/// What a user would edit. A Deployment's ReplicaSets and a CronJob's Jobs are named after it.
fn workload(metadata: &Value, owner: Option<&Value>) -> String {
    let Some(owner) = owner else { return format!("Pod/{}", string(&metadata["name"])) };
    let (kind, name) = (string(&owner["kind"]), string(&owner["name"]));
    match (kind, name.rsplit_once('-')) {
        ("ReplicaSet", Some((deployment, hash))) if metadata["labels"]["pod-template-hash"] == hash => {
            format!("Deployment/{deployment}")
        }
        // The minutes since 1970 at which it was due.
        ("Job", Some((cron_job, due)))
            if due.parse().is_ok_and(|it: u32| (28_000_000..60_000_000).contains(&it)) =>
        {
            format!("CronJob/{cron_job}")
        }
        _ => format!("{kind}/{name}"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_is_named_after_what_its_user_would_edit() {
        let of = |kind: &str, name: &str| {
            let owners = json!([{ "kind": kind, "name": name, "controller": !kind.is_empty() }]);
            let metadata =
                json!({ "name": "p", "labels": { "pod-template-hash": "5d9" }, "ownerReferences": owners });
            Pod::from_json(&json!({ "metadata": metadata })).unwrap().workload
        };
        assert_eq!(
            [
                of("ReplicaSet", "web-5d9"),
                of("ReplicaSet", "my-set"),
                of("Job", "etl-29970000"),
                of("Job", "run-20261225"),
                of("", "")
            ],
            ["Deployment/web", "ReplicaSet/my-set", "CronJob/etl", "Job/run-20261225", "Pod/p"]
        );
    }
}
