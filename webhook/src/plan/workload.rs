//! Warns the author of a Deployment, a Job or another workload about the pods that it will create.
//!
//! A pod's own warnings and refusals go to the controller that creates it, where no person sees them. So the
//! webhook plans the workload's pod template when the workload is applied, and reports the outcome then.

use aliquot_cluster::objects::{annotation, label};

use super::cluster_view::ClusterView;
use super::create::create;
use crate::config::Config;
use crate::parse::pod::PodExt;
use crate::parse::{Request, Workload, compat, keys};

/// Returns the warnings for a workload. A workload is never refused, even if its pods will be.
pub fn workload_warnings(workload: Workload, config: &Config, cluster: ClusterView) -> Vec<String> {
    let Workload { kind, metadata, pod } = workload;
    let mut warnings: Vec<_> = keys::ANNOTATIONS
        .into_iter()
        .chain(keys::RESOURCES)
        .filter(|key| annotation(&metadata, key).or(label(&metadata, key)).is_some())
        .filter(|key| pod.annotation(key).is_none())
        .map(|key| format!("{key} has no effect on the {kind}; put it on the pod template"))
        .collect();
    warnings.extend(compat::misplaced::on_workload(kind, &metadata, &pod, config));
    match Request::parse(pod, config, cluster.namespace).and_then(|request| create(request, config, cluster))
    {
        Ok(plan) => warnings.extend(plan.warnings),
        Err(refusal) => warnings.push(format!("this {kind}'s pods will be refused: {refusal}")),
    }
    warnings
}
