//! Keeps the board usable, and tells the node's pods when it cannot be.
//!
//! A pod still starts without the board, and its memory cap and its cores limit hold. It has no floor, burst or
//! priority, so it gets an Event that says so.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use aliquot_cluster::api;

use crate::agent::Agent;
use crate::inject::board;

/// The board is checked this often, and also whenever a pod changes.
const INTERVAL: Duration = Duration::from_secs(2);

/// Checks the board for as long as the agent runs. Each pod that has a claim gets at most one Event.
pub async fn run(agent: Arc<Agent>) {
    // With the board turned off, the webhook has already warned each pod.
    let Some(dir) = board::dir(&agent.options) else { return };
    let mut changes = agent.pods.subscribe();
    let mut warned = HashSet::new();
    loop {
        let pods = agent.pods.all();
        warned.retain(|uid: &String| pods.iter().any(|pod| pod.uid == *uid));
        if let Err(cause) = board::check(&dir) {
            let message = format!(
                "the node's board cannot be used, so cores are a ceiling and not a floor, and burst and priority \
                 have no effect: {cause:#}; repair that folder, and then recreate the pod"
            );
            for pod in pods.iter().filter(|pod| pod.has_claim) {
                if warned.insert(pod.uid.clone()) {
                    api::warn(&agent.client, pod.subject(), "BoardUnavailable", &message).await;
                }
            }
        }
        tokio::select! {
            () = changes.changed() => {}
            () = tokio::time::sleep(INTERVAL) => {}
        }
    }
}
