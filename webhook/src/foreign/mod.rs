//! Pods that were written for HAMi, Volcano or KAI. What they ask for is put in aliquot's own words.

mod hami;
mod kai;
mod volcano;

use std::fmt::Display;
use std::str::FromStr;

use aliquot_cluster::Mode;
use aliquot_cluster::json::{quantity, string};
use aliquot_share::{Bytes, Cores, InvalidValue, Memory, Priority};
use serde_json::Value;

use crate::pod::{self, map_at, name_of};
use crate::refusal::Refusal;
use crate::request::{Annotation, Namespace, keys, resource};
use crate::rules::Rules;

#[derive(clap::Args)]
#[group(id = "foreign")]
pub struct Options {
    /// Read the resources and annotations of HAMi, Volcano and KAI
    #[arg(long)]
    pub compatibility: bool,
    /// A scheduler that is gone. Pods with a share that name it get the default one
    #[arg(long = "retired-scheduler", value_name = "NAME")]
    retired_schedulers: Vec<String>,
    #[command(flatten)]
    hami: hami::Options,
    /// The MiB in one unit of Volcano's memory resource
    #[arg(long, value_name = "MIB", default_value_t = 1)]
    volcano_memory_factor: u64,
}

/// What one container asks for, of each card.
#[derive(Default)]
struct Wish {
    container: String,
    /// Whose words it was in.
    system: &'static str,
    cards: u64,
    memory: Option<Memory>,
    cores: Option<Cores>,
    priority: Option<Priority>,
    is_exclusive: bool,
    /// The resources that it was read from, which no node has any longer.
    resources: Vec<String>,
}

/// Whether a pod or a namespace has HAMi's label for staying out.
pub fn is_ignored(object: &Value) -> bool {
    object["metadata"]["labels"]["hami.io/webhook"] == "ignore"
}

/// Returns warnings for what has no equivalent.
pub fn translate(pod: &mut Value, rules: &Rules, namespace: &Namespace) -> Result<Vec<String>, Refusal> {
    let options = &rules.foreign;
    if !options.compatibility {
        return Ok(Vec::new());
    }
    let mut wishes = Vec::from_iter(kai::wish(pod)?);
    // HAMi's meaning for a bare card is only for pods about which nobody has said anything else.
    let has_other_share = namespace.is_enforced || !wishes.is_empty() || keys::asks_for_share(pod);
    for container in pod::containers(pod) {
        wishes.extend(volcano::wish(container, options.volcano_memory_factor)?);
        if !is_ignored(pod) && !namespace.ignores_hami {
            wishes.extend(hami::wish(container, &options.hami, !has_other_share, rules.mode_for(pod))?);
        }
    }
    if wishes.is_empty() && !has_other_share {
        return Ok(Vec::new());
    }

    let mut warnings = [hami::warnings(pod), volcano::warnings(pod), kai::warnings(pod)].concat();
    for wish in &wishes {
        annotate(pod, keys::MEMORY, wish, wish.memory)?;
        annotate(pod, keys::CORES, wish, wish.cores)?;
        annotate(pod, keys::PRIORITY, wish, wish.priority)?;
        set_cards(pod, wish, rules)?;
    }
    kai::set_portion(pod);
    if rules.mode_for(pod) == Mode::Dra {
        let exclusive = wishes.iter().any(|wish| wish.is_exclusive).then_some((keys::EXCLUSIVE, "true"));
        for (key, value) in exclusive.into_iter().chain(hami::placement(pod).map(|it| (keys::PLACEMENT, it)))
        {
            map_at(pod, &["metadata", "annotations"]).entry(key).or_insert(value.into());
        }
    } else if wishes.iter().any(|wish| wish.is_exclusive) || hami::placement(pod).is_some() {
        warnings
            .push("attach mode cannot choose a card or keep others off it, as HAMi did for this pod".into());
    }
    let scheduler = string(&pod["spec"]["schedulerName"]);
    if options.retired_schedulers.iter().any(|retired| retired == scheduler) {
        warnings.push(format!("the scheduler {scheduler:?} is retired, so the default one places this pod"));
        pod["spec"]["schedulerName"] = pod::DEFAULT_SCHEDULER.into();
    }
    Ok(warnings)
}

fn annotate<T>(pod: &mut Value, key: &str, wish: &Wish, value: Option<T>) -> Result<(), Refusal>
where
    T: FromStr<Err = InvalidValue> + Copy + Display + PartialEq,
{
    let Some(value) = value else { return Ok(()) };
    match Annotation::<T>::read(pod, key)?.value_for(&wish.container) {
        Some(present) if present == value => Ok(()),
        Some(present) => Err(wish.disagreement(format!("annotation {key}: {present}"), value)),
        None => {
            let annotations = map_at(pod, &["metadata", "annotations"]);
            let earlier = annotations.get(key).map(|list| format!("{},", string(list))).unwrap_or_default();
            annotations.insert(key.into(), format!("{earlier}{}={value}", wish.container).into());
            Ok(())
        }
    }
}

fn set_cards(pod: &mut Value, wish: &Wish, rules: &Rules) -> Result<(), Refusal> {
    for container in pod::containers_mut(pod).filter(|it| name_of(it) == wish.container) {
        for key in &wish.resources {
            pod::remove_resource(container, key);
        }
        if let Some(present) = number(container, &rules.card_resource)?.filter(|&it| it != wish.cards) {
            return Err(wish.disagreement(format!("resource {}: {present}", rules.card_resource), wish.cards));
        }
        pod::set_resource(container, &rules.card_resource, wish.cards);
    }
    Ok(())
}

impl Wish {
    fn disagreement(&self, first: String, value: impl Display) -> Refusal {
        let second = format!("the {value} that it asks of {}", self.system);
        Refusal::Disagreement { container: self.container.clone(), first, second }
    }
}

/// A foreign resource's whole number. Unlike aliquot's own, it may be 0.
fn number(container: &Value, key: &str) -> Result<Option<u64>, Refusal> {
    let Some(text) = pod::resource(container, key) else { return Ok(None) };
    let whole = quantity(&text.as_str().into()).filter(|number| *number >= 0.0 && number.fract() == 0.0);
    let misspelt = || Refusal::spelling(resource::field(container, key), &text, "is not a whole number", 1);
    whole.map(|number| Some(number as u64)).ok_or_else(misspelt)
}

/// An amount in MiB wins over a percentage, and 0 is as good as absent. With neither it is the whole card.
fn memory(container: &Value, mib_key: &str, factor: u64, percent_key: &str) -> Result<Memory, Refusal> {
    let invalid = |key| move |source| Refusal::Value { field: resource::field(container, key), source };
    match (number(container, mib_key)?, number(container, percent_key)?) {
        (Some(units @ 1..), _) => {
            Memory::spread(Bytes::from_mib(units.saturating_mul(factor)), 1).map_err(|_| {
                let text = pod::resource(container, mib_key).unwrap_or_default();
                let meant = Bytes(units).mib().clamp(1, 1 << 20) / factor.max(1);
                Refusal::spelling(
                    resource::field(container, mib_key),
                    &text,
                    "is too much for a count of MiB",
                    meant,
                )
            })
        }
        (_, Some(percent @ 1..)) => format!("{percent}%").parse().map_err(invalid(percent_key)),
        _ => Ok(Memory::Part(aliquot_share::Percent::ALL)),
    }
}

/// More than 100 is 100, and 0 is no limit.
fn cores(percent: Option<u64>) -> Option<Cores> {
    Cores::spread(percent?.min(100), 1).ok()
}

fn no_equivalent(what: impl Display, result: &str) -> String {
    format!("{what} has no equivalent in aliquot: {result}")
}

#[cfg(test)]
mod tests;
