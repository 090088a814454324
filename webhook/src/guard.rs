//! Objects other than pods: claims that would get round the webhook, and workloads that deserve a warning.

use aliquot_cluster::json::{items, string};
use aliquot_cluster::names::DRIVER;
use serde_json::{Value, json};

use crate::admit::{self, Surroundings};
use crate::dra::TEMPLATE_PREFIX;
use crate::refusal::Refusal;
use crate::rules::Rules;

/// For a ResourceClaim or a template from anyone but the webhook and Kubernetes' claim controller.
pub fn refuse_own_claim(object: &Value) -> Result<(), Refusal> {
    let name = crate::pod::name(object);
    let is_template = object["kind"] == "ResourceClaimTemplate";
    let spec = if is_template { &object["spec"]["spec"] } else { &object["spec"] };
    let mut ways = items(&spec["devices"]["requests"])
        .iter()
        .flat_map(|request| items(&request["firstAvailable"]).iter().chain([&request["exactly"]]));
    if ways.any(|way| way["deviceClassName"] == DRIVER) {
        return Err(Refusal::OwnClaim(format!("the {} {name:?}", string(&object["kind"]))));
    }
    if is_template && name.starts_with(TEMPLATE_PREFIX) {
        return Err(Refusal::NameTaken(name.to_owned()));
    }
    Ok(())
}

/// What a workload's pods will be told. Their controller would hear it, and not the person at `kubectl`.
pub fn foresee(workload: &Value, rules: &Rules, around: Surroundings) -> Vec<String> {
    let spec = workload["spec"].get("jobTemplate").map_or(&workload["spec"], |job| &job["spec"]);
    let template = &spec["template"];
    let pod = json!({ "metadata": template["metadata"], "spec": template["spec"] });
    let misplaced = crate::request::keys::ANNOTATIONS.into_iter().filter(|key| {
        workload["metadata"]["annotations"].get(key).is_some()
            && pod["metadata"]["annotations"].get(key).is_none()
    });
    let mut warnings = Vec::from_iter(misplaced.map(|key| {
        format!("{key} has no effect on the {}; put it on the pod template", string(&workload["kind"]))
    }));
    match admit::admit(pod, rules, around) {
        Ok(admitted) => warnings.extend(admitted.warnings),
        Err(refusal) => warnings.push(format!("its pods will be refused: {refusal}")),
    }
    warnings
}
