//! Carries out a plan: holds its cards, evicts its victims, and tells both sides.

use std::time::Duration;

use aliquot_cluster::api::{self, Subject};
use aliquot_cluster::names::HOLD;
use aliquot_cluster::{Cache, Hold};
use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use super::victims::Plan;
use super::{Sharer, subject};

/// For the agent to publish the hold, before the first victim's room is free.
const HOLD_DELAY: Duration = Duration::from_secs(1);

pub(super) async fn carry_out(
    client: &Client,
    pods: &Cache<Sharer>,
    pod: &Value,
    node: &str,
    plan: Plan<'_>,
) -> Result<()> {
    let (winner, priority) = (subject(pod), crate::pod::priority(pod));
    let victims = Vec::from_iter(plan.victims.iter().map(|it| it.subject()));
    for victim in &victims {
        api::evict(client, victim, true).await.with_context(|| format!("{victim} could not be evicted"))?;
    }
    let place = format!("card {} of node {node}", plan.cards.join(", "));
    let hold = Hold { for_pod: winner.uid.into(), priority, node: node.into(), cards: plan.cards.clone() };

    let mut evicted = 0;
    let outcome = async {
        for victim in &victims {
            mark(client, victim, Value::Null, Some(&hold)).await?;
        }
        tokio::time::sleep(HOLD_DELAY).await;
        let is_it = |it: &&Sharer| it.uid == winner.uid && !it.is_terminating && it.hold.is_none();
        let waiting = pods.read().values().find(is_it).and_then(|it| it.unschedulable.clone());
        let Some(waiting) = waiting else { return Ok(()) };
        // This mark outlasts the replica, so that none evicts for the pod again. It fails if the pod has
        // changed, so also if the scheduler has just placed it.
        mark(client, &winner, waiting["metadata"]["resourceVersion"].clone(), Some(&hold)).await?;
        for victim in &victims {
            match api::evict(client, victim, false).await {
                // It has gone by itself.
                Err(error) if api::status_of(&error) == Some(404) => {}
                outcome => outcome.with_context(|| format!("cannot evict {victim}"))?,
            }
            evicted += 1;
        }
        anyhow::Ok(())
    }
    .await;

    let (evicted, spared) = victims.split_at(evicted);
    for victim in evicted {
        let message = format!("evicted to make room on {place} for {winner}, which has priority {priority}");
        api::warn(client, victim.clone(), "Preempted", &message).await;
    }
    for pod in spared.iter().chain(evicted.is_empty().then_some(&winner)) {
        // It may be gone.
        let _ = mark(client, pod, Value::Null, None).await;
    }
    if !evicted.is_empty() {
        let names = Vec::from_iter(evicted.iter().map(Subject::to_string)).join(", ");
        api::warn(client, winner, "Preempting", &format!("evicted {names} to make room on {place}")).await;
    }
    outcome
}

/// Through the status, which the webhook is not asked about, and which users cannot write.
async fn mark(client: &Client, pod: &Subject<'_>, version: Value, hold: Option<&Hold>) -> Result<()> {
    let mut metadata =
        json!({ "uid": pod.uid, "annotations": { HOLD: hold.map(|hold| json!(hold).to_string()) } });
    if !version.is_null() {
        metadata["resourceVersion"] = version;
    }
    let change = Patch::Merge(json!({ "metadata": metadata }));
    let outcome =
        api::of::<Pod>(client, pod.namespace).patch_status(pod.name, &PatchParams::default(), &change).await;
    outcome.map(drop).with_context(|| format!("cannot mark {pod}"))
}
