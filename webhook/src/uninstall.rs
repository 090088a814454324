//! The check that the chart runs, as `--check-uninstall`, before it removes the agents.
//!
//! The kubelet cannot finish deleting a pod that has a claim unless the claim's driver answers. Without the
//! agent, a running pod from dra mode would stay in `Terminating` for ever.

use aliquot_cluster::api::{self, Subject};
use aliquot_cluster::fields::{Fields, METADATA};
use aliquot_cluster::names::TEMPLATE_LABEL;
use aliquot_cluster::view::{PODS_PER_PAGE, View, Viewed};
use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, ListParams};

/// Holds a pod's namespace and name. Nothing else of a pod is read, so no other field can fail the check.
#[derive(Clone, Debug)]
struct PodName(String);

impl View for PodName {
    type Kind = Pod;
    const FIELDS: Fields = Fields::Only(&[("metadata", METADATA)]);

    fn of(pod: Pod) -> Option<Self> {
        Some(Self(Subject::pod(&pod.metadata).to_string()))
    }
}

/// Fails if any pod that is on a node still has one of aliquot's claims.
pub async fn check() -> Result<()> {
    let pods = Api::<Viewed<PodName>>::all(api::connect().await?);
    let running = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed";
    let selection = ListParams::default().labels(TEMPLATE_LABEL).fields(running).limit(PODS_PER_PAGE);
    let mut names = Vec::new();
    api::for_each_object(&pods, selection, |pod| names.extend(pod.view.map(|PodName(name)| name)))
        .await
        .context("cannot list the pods that have a share")?;
    ensure!(
        names.is_empty(),
        "{} pods have a share, and could not terminate without the agent; delete them first: {:.1000}. \
         Then run the same Helm command again. To keep aliquot after a refused uninstall, run `helm rollback`.",
        names.len(),
        names.join(" ")
    );
    Ok(())
}
