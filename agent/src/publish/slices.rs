//! The ResourceSlices. Each card has a slice of its own, because the scheduler of 1.34 uses only the first
//! shared device of a slice, and a pool of its own, so that no change has to be made in several steps.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use aliquot_cluster::json::{entries, items, string};
use aliquot_cluster::names::DRIVER;
use aliquot_cluster::{Cache, Card, Mode, api};
use aliquot_share::Uuid;
use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::api::{Api, DeleteParams, DynamicObject};
use kube::runtime::watcher::Config;
use serde_json::{Value, json};

use super::holds::Holds;
use super::node::Digest;
use super::ranks::{self, Ranks};
use crate::Agent;
use crate::driver::{Condition, Found, Survey};

/// A slice on this node, of any driver.
#[derive(PartialEq)]
struct Present {
    driver: String,
    identity: Identity,
    cards: Vec<Uuid>,
}

/// A slice's UID, and how often its spec has changed.
type Identity = (String, u64);

pub struct Slices {
    agent: Arc<Agent>,
    api: Api<DynamicObject>,
    /// There once the cluster has been seen to share devices.
    present: Option<Cache<Present>>,
    /// By name: what was last written, and what that made.
    written: HashMap<String, (Value, Identity)>,
    holds: Holds,
}

fn identity(slice: &Value) -> Identity {
    (string(&slice["metadata"]["uid"]).to_owned(), slice["metadata"]["generation"].as_u64().unwrap_or(0))
}

/// An API server drops the fields of a feature that is off, and says nothing.
fn ensure_shared(stored: &Value) -> Result<()> {
    ensure!(
        stored["spec"]["devices"][0]["allowMultipleAllocations"] == true,
        "the cluster cannot share devices; turn on the feature gate DRAConsumableCapacity, or use attach mode"
    );
    Ok(())
}

impl Slices {
    pub fn new(agent: &Arc<Agent>) -> Self {
        let api = api::of::<ResourceSlice>(&agent.client, None);
        Self { agent: agent.clone(), api, present: None, written: HashMap::new(), holds: Holds::default() }
    }

    /// Fails unless the cluster can give one device to several pods.
    pub async fn check_cluster(&mut self, node: &Digest) -> Result<()> {
        if self.present.is_some() {
            return Ok(());
        }
        let trial = slice(node, "trial", json!({ "name": "trial", "allowMultipleAllocations": true }));
        match api::apply(&self.api, &trial, true).await {
            Err(error) if api::status_of(&error) == Some(404) => {
                bail!(
                    "the cluster has no resource.k8s.io/v1, which came with Kubernetes 1.34; use attach mode"
                )
            }
            outcome => ensure_shared(&outcome.context("cannot try out a ResourceSlice")?)?,
        }
        let digest = |slice: Value| {
            let attributes =
                items(&slice["spec"]["devices"]).iter().flat_map(|it| entries(&it["attributes"]));
            let cards = attributes.filter_map(|(_, value)| string(&value["string"]).parse().ok()).collect();
            Some(Present {
                driver: string(&slice["spec"]["driver"]).to_owned(),
                identity: identity(&slice),
                cards,
            })
        };
        let here = Config::default().fields(&format!("spec.nodeName={}", node.name));
        self.present = Some(Cache::follow::<ResourceSlice>(&self.agent.client, here, digest).filled().await);
        Ok(())
    }

    /// Another driver that names one of the cards that aliquot would share.
    pub fn rival(&self, survey: &Survey) -> Option<String> {
        let is_ours = |uuid: &Uuid| survey.card(*uuid).is_some_and(|card| card.condition != Condition::Mig);
        let present = self.present.as_ref()?.read();
        present
            .values()
            .find(|it| it.driver != DRIVER && it.cards.iter().any(is_ours))
            .map(|it| it.driver.clone())
    }

    /// Makes the node's slices exactly those of `offered`.
    pub async fn publish(
        &mut self,
        node: &Digest,
        survey: &Survey,
        offered: &[(&Found, Card)],
    ) -> Result<()> {
        let Some(cache) = self.present.as_ref().filter(|_| self.agent.options.mode == Mode::Dra) else {
            return Ok(());
        };
        let mut present: HashMap<_, _> = (cache.read().iter().filter(|(_, slice)| slice.driver == DRIVER))
            .map(|((_, name), slice)| (name.clone(), slice.identity.clone()))
            .collect();
        let rooms = Vec::from_iter(
            offered.iter().map(|(found, card)| (card.room, self.agent.pods.booked_on(found.uuid))),
        );
        let version = survey.driver.clone().and_then(Result::ok).unwrap_or_default();

        let now = Instant::now();
        self.holds.update(&self.agent.pods.all(), now);

        let mut due = Vec::new();
        for (((found, card), ranks), (_, booked)) in offered.iter().zip(ranks::rank(&rooms)).zip(&rooms) {
            let steering = Steering {
                ranks,
                is_in_use: booked.seats > 0,
                least_priority: self.holds.least_priority(&card.uuid, now),
            };
            let wanted = slice(node, &card.device_name(), device(found, card, steering, &version));
            let name = string(&wanted["metadata"]["name"]).to_owned();
            let stands =
                present.remove(&name).zip(self.written.get(&name)).is_some_and(|(now, (written, made))| {
                    *written == wanted && now.0 == made.0 && now.1 <= made.1
                });
            due.extend((!stands).then_some((name, wanted)));
        }
        let writes = due.iter().map(|(_, wanted)| api::apply(&self.api, wanted, false));
        let stored = futures::future::try_join_all(writes).await?;
        for ((name, wanted), stored) in due.into_iter().zip(stored) {
            ensure_shared(&stored)?;
            self.written.insert(name, (wanted, identity(&stored)));
        }
        for name in present.keys() {
            self.api.delete_opt(name, &DeleteParams::default()).await?;
            self.written.remove(name);
        }
        Ok(())
    }
}

fn slice(node: &Digest, card: &str, device: Value) -> Value {
    let name = format!("{}-{card}", format!("{:.200}", node.name).trim_end_matches('.'));
    let owner =
        json!({ "apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid, "controller": true });
    json!({
        "apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice",
        "metadata": { "name": name, "ownerReferences": [owner] },
        "spec": {
            "driver": DRIVER, "nodeName": node.name,
            "pool": { "name": name, "generation": 1, "resourceSliceCount": 1 },
            "devices": [device],
        },
    })
}

/// The attributes that change as pods come and go.
struct Steering {
    ranks: Ranks,
    is_in_use: bool,
    least_priority: i64,
}

fn device(found: &Found, card: &Card, steering: Steering, driver_version: &str) -> Value {
    let (place, Steering { ranks, is_in_use, least_priority }) = (&found.place, steering);
    let mut attributes = json!({
        "uuid": { "string": card.uuid },
        "model": { "string": format!("{:.64}", card.model) },
        "usableMiB": { "int": card.usable_mib },
        "driverVersion": { "string": driver_version },
        "index": { "int": place.index },
        "pciAddress": { "string": place.pci_address },
        "resource.kubernetes.io/pcieRoot": { "string": place.pcie_root },
        "numaNode": { "int": place.numa_node },
        "inUse": { "bool": is_in_use },
        "packRank": { "int": ranks.pack },
        "spreadRank": { "int": ranks.spread },
        "leastPriority": { "int": least_priority },
    });
    let is_known = |attribute: &Value| entries(attribute).all(|(_, value)| !value.is_null());
    attributes.as_object_mut().into_iter().for_each(|all| all.retain(|_, attribute| is_known(attribute)));

    let one_pods_most = format!("{}Mi", card.usable_mib.min(card.room.memory_mib));
    let counted = |value: u64, default: &str| json!({ "value": value.to_string(), "requestPolicy": { "default": default, "validRange": { "min": "0" } } });
    json!({
        "name": card.device_name(),
        "allowMultipleAllocations": true,
        "attributes": attributes,
        "capacity": {
            "memory": {
                "value": format!("{}Mi", card.room.memory_mib),
                "requestPolicy": { "default": one_pods_most, "validRange": { "min": "0", "max": one_pods_most } },
            },
            "cores": counted(card.room.cores, "0"),
            "seats": counted(card.room.seats, "1"),
        },
    })
}
