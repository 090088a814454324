//! The kubelet cannot finish deleting a pod with a claim unless the claim's driver answers.

use aliquot_cluster::api;
use aliquot_cluster::json::string;
use aliquot_cluster::names::TEMPLATE_LABEL;
use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;

/// Fails if uninstalling now would leave pods that can never end.
pub async fn check() -> Result<()> {
    let running = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed";
    let selection = ListParams::default().labels(TEMPLATE_LABEL).fields(running);
    let mut names = Vec::new();
    api::list(&api::of::<Pod>(&api::connect().await?, None), selection, |pod| {
        names.push(format!("{}/{}", string(&pod["metadata"]["namespace"]), crate::pod::name(&pod)));
    })
    .await
    .context("cannot list the pods that have a share")?;
    ensure!(
        names.is_empty(),
        "{} pods have a share, and could not end without the agent; delete them first: {:.1000}\n\
         Then run the same Helm command again. To keep aliquot after a refused uninstall, run `helm rollback`.",
        names.len(),
        names.join(" ")
    );
    Ok(())
}
