//! What a pod asks for: its annotations and resources, read into one share for each container.

mod annotation;
mod choice;
pub mod keys;
mod namespace;
pub mod resource;

use aliquot_cluster::{Mode, Stage, Tenant};
use aliquot_share::{Bytes, Cores, Memory, Priority, Share, Switch};
pub use annotation::Annotation;
pub use choice::{Choice, Placement};
pub use namespace::{Namespace, exceeds};
use serde_json::Value;

use crate::pod::{self, name_of};
use crate::refusal::Refusal;
use crate::rules::Rules;

pub struct Request {
    /// Empty if the pod asks for no share.
    pub tenants: Vec<Tenant>,
    pub warnings: Vec<String>,
}

/// `earlier` are the containers that had a share when the pod was here before.
pub fn read(
    pod: &Value,
    rules: &Rules,
    namespace: &Namespace,
    earlier: &[String],
) -> Result<Request, Refusal> {
    let card_resource = &rules.card_resource;
    let mut warnings = keys::check(pod)?;
    let memory = Annotation::<Memory>::read(pod, keys::MEMORY)?;
    let cores = Annotation::<Cores>::read(pod, keys::CORES)?;
    let mut burst = Annotation::<Switch>::read(pod, keys::BURST)?;
    let mut priority = Annotation::<Priority>::read(pod, keys::PRIORITY)?;
    if rules.mode_for(pod) == Mode::Attach {
        warnings.extend(unmet_in_attach_mode(pod, &burst, &priority));
        (burst, priority) = (Annotation::absent(), Annotation::absent());
    }

    let has_own_share = |container: &Value| {
        let name = name_of(container);
        memory.names(name)
            || cores.names(name)
            || keys::RESOURCES.iter().any(|key| pod::resource(container, key).is_some())
    };
    let asks_for_card = |container: &Value| resource::card_key(container, card_resource).is_some();

    let has_pod_share = memory.is_for_all() || cores.is_for_all();
    let mut users: Vec<_> =
        pod::containers(pod).filter(|it| has_own_share(it) || asks_for_card(it)).collect();
    if users.is_empty() && has_pod_share {
        // Another webhook may have put a container first since. One that asks for no cards in so many
        // words is the last resort.
        let is_new = |container| !earlier.iter().any(|name| name == name_of(container));
        let containers = pod::items(&pod["spec"]["containers"]).iter();
        users.extend(containers.min_by_key(|it| (pod::resource(it, card_resource).is_some(), is_new(it))));
    }
    // In dra mode nobody else would give the others their cards.
    let is_for_all_users = has_pod_share
        || namespace.is_enforced
        || (rules.mode_for(pod) == Mode::Dra && users.iter().any(|it| has_own_share(it)));
    let (sharers, unlimited): (Vec<_>, Vec<_>) =
        users.into_iter().partition(|it| is_for_all_users || has_own_share(it));
    if !sharers.is_empty() {
        let warning = |container| {
            format!("container {:?} has a card but no share, so it is not limited", name_of(container))
        };
        warnings.extend(unlimited.into_iter().map(warning));
    }

    let tenant = |container: &Value| {
        let name = name_of(container);
        let annotated = Share {
            memory: memory.value_for(name),
            cores: cores.value_for(name),
            burst: burst.value_for(name) == Some(Switch(true)),
            priority: priority.value_for(name).unwrap_or_default(),
        };
        let (share, cards) = combine(container, annotated, resource::card_key(container, card_resource))?;
        let stage = if pod::runs_in_turn(pod, container) { Stage::Init } else { Stage::Lasting };
        Ok(Tenant::new(name, stage, namespace.with_defaults(share)?, cards))
    };
    Ok(Request { tenants: sharers.into_iter().map(tenant).collect::<Result<_, _>>()?, warnings })
}

fn unmet_in_attach_mode(
    pod: &Value,
    burst: &Annotation<Switch>,
    priority: &Annotation<Priority>,
) -> Vec<String> {
    let names = || pod::containers(pod).map(name_of);
    let unmet = [
        (
            keys::BURST,
            names().any(|name| burst.value_for(name) == Some(Switch(true))),
            "the cores share stays a ceiling",
        ),
        (
            keys::PRIORITY,
            names().any(|name| priority.value_for(name).unwrap_or_default() != Priority::Normal),
            "nobody stands back",
        ),
    ];
    let warning =
        |(key, _, result)| format!("{key} has no effect in attach mode, where pods share no state: {result}");
    unmet.into_iter().filter(|&(_, is_asked, _)| is_asked).map(warning).collect()
}

/// A container's share and its number of cards. An annotation is for each card, and a resource is the
/// total over them.
fn combine(
    container: &Value,
    annotated: Share,
    card_resource: Option<&str>,
) -> Result<(Share, u64), Refusal> {
    let disagreement = |first: String, key: &str| Refusal::Disagreement {
        container: name_of(container).to_owned(),
        first,
        second: format!("resource {key}: {}", pod::resource(container, key).unwrap_or_default()),
    };
    let count = |key| resource::count(container, key);

    let cards =
        match (count(keys::CARDS)?, card_resource.map(count).transpose()?.flatten().zip(card_resource)) {
            (Some(ours), Some((theirs, key))) if ours != theirs => {
                return Err(disagreement(format!("resource {}: {ours}", keys::CARDS), key));
            }
            (ours, theirs) => ours.or(theirs.map(|(cards, _)| cards)).unwrap_or(1),
        };
    let invalid = |key| move |source| Refusal::Value { field: resource::field(container, key), source };
    let memory = count(keys::MEMORY_MIB)?.map(|total| Memory::spread(Bytes::from_mib(total), cards));
    let memory = memory.transpose().map_err(invalid(keys::MEMORY_MIB))?;
    let cores = count(keys::CORES)?
        .map(|total| Cores::spread(total, cards))
        .transpose()
        .map_err(invalid(keys::CORES))?;

    let per_card =
        |key, value: &dyn std::fmt::Display| format!("annotation {key}: {value} on each of {cards} card(s)");
    let same_size = |a, b| matches!((a, b), (Memory::Size(a), Memory::Size(b)) if a.mib() == b.mib());
    if let Some((annotated, _)) = annotated.memory.zip(memory).filter(|&(a, b)| !same_size(a, b)) {
        return Err(disagreement(per_card(keys::MEMORY, &annotated), keys::MEMORY_MIB));
    }
    if let Some((annotated, _)) = annotated.cores.zip(cores).filter(|(a, b)| a != b) {
        return Err(disagreement(per_card(keys::CORES, &annotated), keys::CORES));
    }
    Ok((Share { memory: annotated.memory.or(memory), cores: annotated.cores.or(cores), ..annotated }, cards))
}
