//! Compares the driver's own figures with each container's share, from outside the container.

mod observations;
mod process;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use aliquot_cluster::api;
use aliquot_cluster::service::Complaint;
use aliquot_share::locations::NODE_STATUS;
use anyhow::{Context, Result};
use serde_json::json;

pub use self::observations::{Observations, Observed, Violation};
use crate::driver::Survey;
use crate::pods::Pod;
use crate::tenants::{self, Row};
use crate::{Agent, files};

/// Looks at each survey, and leaves what it finds for the metrics and for `aliquot top`.
pub async fn keep_watch(agent: Arc<Agent>) {
    let (mut surveys, mut last) = (agent.survey.clone(), Instant::now());
    let (mut status_complaint, mut eviction_complaint) = (Complaint::default(), Complaint::default());
    let mut evicted = HashSet::new();
    while surveys.changed().await.is_ok() {
        let (survey, pods) = (agent.survey(), agent.pods.all());
        let elapsed = std::mem::replace(&mut last, Instant::now()).elapsed();
        let sightings = process::sight(&survey, &pods);
        agent.observations.lock().take_in(&sightings, &pods, elapsed);
        let mut rows = tenants::gather(&agent, &survey);
        let news = agent.observations.lock().judge(&mut rows, agent.options.mode);
        status_complaint.about(write_status(&agent, &survey, &rows));

        for (row, message) in news {
            let Row { pod, container, card, .. } = &rows[row];
            api::warn(
                &agent.client,
                subject(pod),
                "ShareNotEnforced",
                &format!("container {container:?} {message} on card {card}"),
            )
            .await;
        }
        evicted.retain(|uid| pods.iter().any(|pod| pod.uid == *uid));
        for row in rows.iter().filter(|row| agent.options.evict && row.observed.deserves_eviction()) {
            let is_due = !row.pod.belongs_to_node && !evicted.contains(&row.pod.uid);
            if is_due && eviction_complaint.about(evict(&agent, row).await).is_some() {
                evicted.insert(row.pod.uid.clone());
            }
        }
    }
}

fn subject(pod: &Pod) -> api::Subject<'_> {
    api::Subject { kind: "Pod", namespace: Some(&pod.namespace), name: &pod.name, uid: &pod.uid }
}

/// A disruption budget can refuse it, and then it is tried again.
async fn evict(agent: &Agent, Row { pod, container, .. }: &Row) -> Result<()> {
    api::evict(&agent.client, &subject(pod), false)
        .await
        .with_context(|| format!("cannot evict {}/{}", pod.namespace, pod.name))?;
    let message = format!("evicted, because container {container:?} is not held to a share of its card");
    api::warn(&agent.client, subject(pod), "Evicted", &message).await;
    Ok(())
}

fn write_status(agent: &Agent, survey: &Survey, rows: &[Row]) -> Result<()> {
    let name = std::path::Path::new(NODE_STATUS).file_name().unwrap_or_default();
    std::fs::create_dir_all(&agent.options.run_dir).context("cannot create the folder for the status")?;
    files::put(
        &agent.options.run_dir.join(name),
        json!(tenants::status(agent, survey, rows)).to_string().as_bytes(),
    )
}
