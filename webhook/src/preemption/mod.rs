//! Makes room on a card for a pending pod of higher priority, which the scheduler does not do for claims.
//!
//! `victims` and `fit` decide, and are pure. Here is what they need from the API server, and `evict` acts.

mod evict;
mod fit;
mod leader;
mod victims;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aliquot_cluster::api::{self, Subject};
use aliquot_cluster::json::{items, string};
use aliquot_cluster::names::TEMPLATE_LABEL;
use aliquot_cluster::service::Complaint;
use aliquot_cluster::{Booking, Cache, Hold, Room};
use anyhow::{Context, Result};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::Client;
use kube::api::ListParams;
use kube::runtime::watcher::Config;
use serde_json::Value;

use self::fit::Place;
use self::victims::{Budget, Occupant, Plan, Wanted};
use crate::cluster::Cluster;
use crate::node::Node;
use crate::pod;
use crate::request::Choice;

const PERIOD: Duration = Duration::from_secs(1);
/// Before a pod for which nothing could be done is looked at again.
const REST: Duration = Duration::from_secs(15);

/// Each takes calls to the API server. The likeliest come first.
const MOST_NODES_EXAMINED: usize = 20;

/// A pod with a claim that has not finished.
#[derive(PartialEq)]
struct Sharer {
    uid: String,
    priority: i64,
    created: String,
    is_terminating: bool,
    is_kueues: bool,
    hold: Option<Hold>,
    /// The whole pod, while the scheduler has found no place for it.
    unschedulable: Option<Arc<Value>>,
}

/// What one claim has booked.
#[derive(PartialEq)]
struct Allocation {
    node: String,
    pod_uid: String,
    /// By device name.
    rooms: Vec<(String, Room)>,
}

struct Preemptor {
    client: Client,
    nodes: Cache<Node>,
    pods: Cache<Sharer>,
    claims: Cache<Allocation>,
    reads_hami: bool,
    /// By UID: when a pod was last looked at in earnest, and what it was told.
    resting: HashMap<String, (Instant, String)>,
}

pub fn start(cluster: &Cluster, reads_hami: bool) {
    let client = cluster.client.clone();
    let pods = Cache::follow::<core::Pod>(&client, Config::default().labels(TEMPLATE_LABEL), sharer);
    let claims = Cache::follow::<ResourceClaim>(&client, Config::default(), |claim| allocation(&claim));
    let (nodes, mut lease) = (cluster.nodes.clone(), leader::Lease::new(cluster));
    tokio::spawn(async move {
        let (pods, claims) = (pods.filled().await, claims.filled().await);
        let mut preemptor = Preemptor { client, nodes, pods, claims, reads_hami, resting: HashMap::new() };
        let mut complaint = Complaint::default();
        loop {
            tokio::time::sleep(PERIOD).await;
            let round = async {
                let Some(term) = lease.hold().await.context("cannot take part in the election")? else {
                    return Ok(());
                };
                tokio::time::timeout(term, preemptor.help_one_pod())
                    .await
                    .context("preemption took too long")?
            };
            complaint.about(round.await);
        }
    });
}

fn sharer(pod: Value) -> Option<Sharer> {
    let is_unschedulable = |it: &Value| it["type"] == "PodScheduled" && it["reason"] == "Unschedulable";
    let is_waiting =
        pod["spec"]["nodeName"].is_null() && items(&pod["status"]["conditions"]).iter().any(is_unschedulable);
    (!["Succeeded", "Failed"].contains(&string(&pod["status"]["phase"]))).then(|| Sharer {
        uid: string(&pod["metadata"]["uid"]).to_owned(),
        priority: pod::priority(&pod),
        created: string(&pod["metadata"]["creationTimestamp"]).to_owned(),
        is_terminating: !pod["metadata"]["deletionTimestamp"].is_null(),
        is_kueues: pod::is_managed_by_kueue(&pod),
        hold: Hold::of_pod(&pod),
        unschedulable: is_waiting.then(|| Arc::new(fit::without_bulk(pod))),
    })
}

fn allocation(claim: &Value) -> Option<Allocation> {
    let rooms =
        Vec::from_iter(Room::allocated(claim).map(|(it, room)| (string(&it["device"]).to_owned(), room)));
    let node = claim.pointer("/status/allocation/nodeSelector/nodeSelectorTerms/0/matchFields/0/values/0")?;
    let pod_uid = string(&claim["status"]["reservedFor"][0]["uid"]).to_owned();
    (!rooms.is_empty()).then(|| Allocation { node: string(node).to_owned(), pod_uid, rooms })
}

fn subject(pod: &Value) -> Subject<'_> {
    let text = |key| string(&pod["metadata"][key]);
    Subject { kind: "Pod", namespace: Some(text("namespace")), name: text("name"), uid: text("uid") }
}

impl Preemptor {
    /// Only one, so that the next decision sees what this one did.
    async fn help_one_pod(&mut self) -> Result<()> {
        let waiting = self.waiting_pods();
        self.resting.retain(|uid, _| waiting.iter().any(|pod| pod["metadata"]["uid"] == **uid));
        let mut occupants = None;
        for pod in waiting {
            let (uid, choice) = (subject(&pod).uid, Choice::read(&pod, self.reads_hami));
            let (Some(booking), Ok(choice)) = (Booking::of_pod(&pod), choice) else { continue };
            if self.resting.get(uid).is_some_and(|(since, _)| since.elapsed() < REST) {
                continue;
            }
            let wanted = Wanted { booking: &booking, choice: &choice, priority: pod::priority(&pod) };
            let occupants = &*occupants.get_or_insert_with(|| self.occupants());
            let nodes = self.promising_nodes(&pod, wanted, occupants);
            if nodes.is_empty() {
                continue;
            }

            let told =
                self.resting.insert(uid.to_owned(), (Instant::now(), String::new())).map(|(_, told)| told);
            match self.decide(&pod, wanted, &nodes, occupants).await? {
                Ok((node, plan)) if !plan.victims.is_empty() => {
                    return evict::carry_out(&self.client, &self.pods, &pod, &node.name, plan).await;
                }
                Ok(_) => {}
                Err(reason) => {
                    let message = format!("no pod is evicted for this one: {reason}");
                    if told.as_ref() != Some(&message) {
                        api::warn(&self.client, subject(&pod), "PreemptionDeclined", &message).await;
                    }
                    self.resting.insert(uid.to_owned(), (Instant::now(), message));
                }
            }
        }
        Ok(())
    }

    /// Those that may have room made for them, the most important first.
    fn waiting_pods(&self) -> Vec<Arc<Value>> {
        let pods = self.pods.read();
        let lowest = pods.values().map(|pod| pod.priority).min();
        let may_preempt = |it: &&Sharer| {
            !it.is_terminating && !it.is_kueues && it.hold.is_none() && Some(it.priority) > lowest
        };
        let mut waiting = Vec::from_iter(pods.values().filter(may_preempt));
        waiting.sort_by_key(|pod| (-pod.priority, &pod.created));
        let whole = waiting.into_iter().filter_map(|pod| pod.unschedulable.clone());
        whole.filter(|pod| pod["spec"]["preemptionPolicy"] != "Never").collect()
    }

    /// By node. Room that is on its way to being free is left out.
    fn occupants(&self) -> HashMap<String, Vec<Occupant>> {
        let (pods, claims) = (self.pods.read(), self.claims.read());
        let by_uid: HashMap<_, _> = pods.iter().map(|(key, pod)| (&pod.uid, (key, pod))).collect();
        let mut occupants = HashMap::<_, Vec<_>>::new();
        for Allocation { node, pod_uid, rooms } in claims.values() {
            if let Some(((namespace, name), pod)) = by_uid.get(pod_uid).filter(|(_, pod)| !pod.is_terminating)
            {
                occupants.entry(node.clone()).or_default().push(Occupant {
                    namespace: namespace.clone(),
                    name: name.clone(),
                    uid: pod.uid.clone(),
                    priority: (!pod.is_kueues).then_some(pod.priority),
                    created: pod.created.clone(),
                    rooms: rooms.clone(),
                });
            }
        }
        occupants
    }

    /// The nodes where evictions could free the cards, the cheapest first.
    fn promising_nodes(
        &self,
        pod: &Value,
        wanted: Wanted,
        occupants: &HashMap<String, Vec<Occupant>>,
    ) -> Vec<Node> {
        let pods = self.pods.read();
        let is_victim_leaving =
            |hold: &Hold| pods.values().any(|it| it.is_terminating && it.hold.as_ref() == Some(hold));
        let is_recent = |uid| self.resting.get(uid).is_some_and(|(since, _)| since.elapsed() < REST);
        let waiting = pods.values().filter(|it| it.unschedulable.is_some()).filter_map(|it| it.hold.as_ref());
        let held = Vec::from_iter(waiting.filter(|hold| is_victim_leaving(hold) || is_recent(&hold.for_pod)));

        let mut nodes = Vec::new();
        for node in self.nodes.read().values().filter(|node| node.is_selected_by(pod)) {
            let mut node = node.clone();
            node.cards.retain(|card| {
                !held.iter().any(|hold| hold.node == node.name && hold.cards.contains(&card.uuid))
            });
            let here = occupants.get(&node.name).map_or(&[][..], Vec::as_slice);
            nodes.extend(
                victims::plan(wanted, &node.cards, here, &[], |_| true).map(|plan| (plan.cost(), node)),
            );
        }
        nodes.sort_by(|a, b| a.0.cmp(&b.0));
        // Where the cards alone would do, something else keeps the pod out. Those nodes must not crowd out the rest.
        let free = nodes.iter().take_while(|(cost, _)| cost.is_nothing()).count();
        nodes.drain(free.min(MOST_NODES_EXAMINED)..free);
        nodes.into_iter().take(2 * MOST_NODES_EXAMINED).map(|(_, node)| node).collect()
    }

    /// The cheapest plan after which the pod surely runs, or why there is none.
    async fn decide<'a>(
        &self,
        pod: &Value,
        wanted: Wanted<'_>,
        nodes: &'a [Node],
        occupants: &'a HashMap<String, Vec<Occupant>>,
    ) -> Result<Result<(&'a Node, Plan<'a>), String>> {
        let volumes = match (fit::unforeseeable(pod), self.volume_affinities(pod).await?) {
            (Some(what), _) => return Ok(Err(format!("it has {what}, so it might still not run"))),
            (_, None) => {
                return Ok(Err("it has a volume that is not bound, so it might still not run".into()));
            }
            (None, Some(volumes)) => volumes,
        };
        let (mut best, mut reason) =
            (None::<(&Node, Plan)>, "it could not run on any node that has pods of lower priority");
        let mut known_budgets = BTreeMap::new();
        for node in nodes.iter().filter(|node| volumes.iter().all(|selector| node.meets(selector))) {
            let here = occupants.get(&node.name).map_or(&[][..], Vec::as_slice);
            let at_best = victims::plan(wanted, &node.cards, here, &[], |_| true).map(|plan| plan.cost());
            if best.as_ref().is_some_and(|(_, plan)| Some(plan.cost()) <= at_best) {
                break;
            }
            let Some(place) = self.place(&node.name).await? else { continue };
            for namespace in BTreeSet::from_iter(here.iter().map(|it| &it.namespace)) {
                if !known_budgets.contains_key(namespace) {
                    let mut found = Vec::new();
                    let budgets = api::of::<PodDisruptionBudget>(&self.client, Some(namespace));
                    api::list(&budgets, ListParams::default(), |budget| found.push(budget)).await?;
                    known_budgets.insert(namespace.clone(), found);
                }
            }
            let budgets: Vec<Budget> = known_budgets.values().flatten().map(|it| place.budget(it)).collect();
            let fits = place.test_for(pod);
            let plan = |budgets| victims::plan(wanted, &node.cards, here, budgets, &fits);
            match plan(&budgets) {
                Some(plan) if best.as_ref().is_none_or(|(_, best)| plan.cost() < best.cost()) => {
                    best = Some((node, plan))
                }
                None if plan(&[]).is_some() => {
                    reason = "disruption budgets protect the pods of lower priority"
                }
                _ => {}
            }
        }
        Ok(best.ok_or(reason.into()))
    }

    async fn place(&self, name: &str) -> Result<Option<Place>> {
        let Some(node) = api::get(&api::of::<core::Node>(&self.client, None), name).await? else {
            return Ok(None);
        };
        let here = format!("spec.nodeName={name},status.phase!=Succeeded,status.phase!=Failed");
        let (mut pods, selection) = (Vec::new(), ListParams::default().fields(&here));
        api::list(&api::of::<core::Pod>(&self.client, None), selection, |it| {
            pods.push(fit::without_bulk(it))
        })
        .await?;
        Ok(Some(Place { node, pods }))
    }

    /// The nodes to which the pod's volumes tie it, or nothing if one is not bound yet.
    async fn volume_affinities(&self, pod: &Value) -> Result<Option<Vec<Value>>> {
        let claims = api::of::<core::PersistentVolumeClaim>(&self.client, subject(pod).namespace);
        let mut selectors = Vec::new();
        for volume in items(&pod["spec"]["volumes"]) {
            let generated =
                volume.get("ephemeral").map(|_| format!("{}-{}", pod::name(pod), pod::name_of(volume)));
            let Some(name) = pod::text(&volume["persistentVolumeClaim"]["claimName"]).or(generated) else {
                continue;
            };
            let claim = api::get(&claims, &name).await?.unwrap_or_default();
            let Some(bound) = claim["spec"]["volumeName"].as_str() else { return Ok(None) };
            let bound = api::get(&api::of::<core::PersistentVolume>(&self.client, None), bound).await?;
            selectors.extend(bound.and_then(|it| it.pointer("/spec/nodeAffinity/required").cloned()));
        }
        Ok(Some(selectors))
    }
}
