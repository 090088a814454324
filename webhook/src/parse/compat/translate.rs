//! Rewrites a pod that asks HAMi, Volcano or KAI for a share, so that it asks aliquot for the same share.
//!
//! The amounts become aliquot's annotations, and the other system's resources are removed. It runs for each
//! new pod, and again when a pod's original manifest is applied to the running pod.

use std::fmt::Display;
use std::str::FromStr;

use aliquot_cluster::Mode;
use aliquot_share::InvalidValue;
use k8s_openapi::api::core::v1::Pod;

use super::common::{CompatShare, whole_number};
use super::{hami, kai, volcano};
use crate::config::Config;
use crate::parse::annotation::Annotation;
use crate::parse::namespace::NamespaceSettings;
use crate::parse::pod::{DEFAULT_SCHEDULER, PodExt};
use crate::parse::rewrite::{PodRewriter, Rewrite};
use crate::parse::{keys, resource};
use crate::refusal::Refusal;

/// Translates the pod if compatibility is on. Returns a warning for each setting that has no equivalent.
pub fn translate(
    rewriter: &mut PodRewriter,
    config: &Config,
    namespace: &NamespaceSettings,
) -> Result<Vec<String>, Refusal> {
    if !config.compat.is_enabled {
        return Ok(Vec::new());
    }
    let pod = rewriter.pod();
    let has_aliquot_share = namespace.is_enforced() || keys::asks_for_share(pod);
    let shares = read_shares(pod, config, namespace, has_aliquot_share)?;
    if shares.is_empty() && !has_aliquot_share {
        return Ok(Vec::new());
    }
    let mut warnings = hami::warnings(pod);
    warnings.extend(volcano::warning(pod));
    warnings.extend(kai::warnings(pod));

    for share in &shares {
        add_to_annotation(rewriter, keys::MEMORY, share, share.memory)?;
        add_to_annotation(rewriter, keys::CORES, share, share.cores)?;
        add_to_annotation(rewriter, keys::PRIORITY, share, share.priority)?;
        replace_resources(rewriter, share, &config.card_resource)?;
    }
    if let Some(rewrite) = kai::portion_variable(rewriter.pod()) {
        rewriter.push(rewrite);
    }
    warnings.extend(translate_card_choice(rewriter, &shares, config));
    warnings.extend(replace_retired_scheduler(rewriter, config));
    Ok(warnings)
}

/// Returns every share that the pod asks of another system.
fn read_shares(
    pod: &Pod,
    config: &Config,
    namespace: &NamespaceSettings,
    has_aliquot_share: bool,
) -> Result<Vec<CompatShare>, Refusal> {
    let mut shares: Vec<_> = kai::share(pod)?.into_iter().collect();
    // If the pod has a share from aliquot or KAI, a count of cards only says how many cards that share is of.
    let count_alone_is_a_request = !has_aliquot_share && shares.is_empty();
    let reads_hami = !namespace.ignores_hami && !keys::opts_out_of_hami(&pod.metadata);
    let has_board = config.why_no_board(resource::mode_for(pod, config)).is_none();
    for container in pod.user_containers() {
        shares.extend(volcano::share(container, config.compat.volcano_memory_factor)?);
        if reads_hami {
            shares.extend(hami::share(container, &config.compat.hami, count_alone_is_a_request, has_board)?);
        }
    }
    Ok(shares)
}

/// Appends `container=amount` to one of aliquot's annotations, unless the annotation already gives the
/// container that amount. Refuses the pod if the annotation gives it a different one.
fn add_to_annotation<T>(
    rewriter: &mut PodRewriter,
    key: &str,
    share: &CompatShare,
    amount: Option<T>,
) -> Result<(), Refusal>
where
    T: FromStr<Err = InvalidValue> + Copy + Display + PartialEq,
{
    let Some(amount) = amount else { return Ok(()) };
    match Annotation::<T>::read(rewriter.pod(), key)?.value_for(&share.container) {
        Some(present) if present == amount => Ok(()),
        Some(present) => Err(disagreement(format!("annotation {key}: {present}"), share, amount)),
        None => {
            let earlier = rewriter.pod().annotation(key).map(|list| format!("{list},")).unwrap_or_default();
            let value = format!("{earlier}{}={amount}", share.container);
            rewriter.push(Rewrite::SetAnnotation { key: key.into(), value });
            Ok(())
        }
    }
}

/// Removes the other system's resources from the share's container, and gives it a plain count of cards.
fn replace_resources(
    rewriter: &mut PodRewriter,
    share: &CompatShare,
    card_resource: &str,
) -> Result<(), Refusal> {
    for name in &share.resources {
        rewriter.push(Rewrite::RemoveResource { container: share.container.clone(), name: name.clone() });
    }
    if let Some(container) =
        rewriter.pod().user_containers().find(|container| container.name == share.container)
        && let Some(present) = whole_number(container, card_resource)?
        && present != share.cards
    {
        return Err(disagreement(format!("resource {card_resource}: {present}"), share, share.cards));
    }
    let container = share.container.clone();
    rewriter.push(Rewrite::SetResource { container, name: card_resource.into(), amount: share.cards });
    Ok(())
}

/// Adds aliquot's annotations for exclusive cards and for placement, unless the pod has its own. Attach mode
/// can honour neither, so there it returns a warning instead.
fn translate_card_choice(
    rewriter: &mut PodRewriter,
    shares: &[CompatShare],
    config: &Config,
) -> Option<String> {
    let exclusive = shares.iter().any(|share| share.is_exclusive).then_some("true");
    let placement = hami::placement(rewriter.pod());
    if resource::mode_for(rewriter.pod(), config) == Mode::Attach {
        let warning = "HAMi chose this pod's card or kept other pods off it, but attach mode can do neither";
        return (exclusive.is_some() || placement.is_some()).then(|| warning.into());
    }
    for (key, value) in [(keys::EXCLUSIVE, exclusive), (keys::PLACEMENT, placement)] {
        if let Some(value) = value
            && rewriter.pod().annotation(key).is_none()
        {
            rewriter.push(Rewrite::SetAnnotation { key: key.into(), value: value.into() });
        }
    }
    None
}

/// Gives the pod to the default scheduler if it names one that has been removed, and returns a warning.
fn replace_retired_scheduler(rewriter: &mut PodRewriter, config: &Config) -> Option<String> {
    let scheduler = rewriter.pod().spec().scheduler_name.clone().unwrap_or_default();
    if !config.compat.retired_schedulers.contains(&scheduler) {
        return None;
    }
    rewriter.push(Rewrite::SetScheduler(DEFAULT_SCHEDULER.into()));
    Some(format!("the scheduler {scheduler:?} is retired, so the default scheduler places this pod"))
}

/// Makes the refusal for a field, described by `first`, that disagrees with an amount in `share`.
fn disagreement(first: String, share: &CompatShare, amount: impl Display) -> Refusal {
    let second = format!("the {amount} that it requests from {}", share.system);
    Refusal::Disagreement { container: share.container.clone(), first, second }
}
