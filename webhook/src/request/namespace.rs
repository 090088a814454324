//! A namespace's default share and its maximum.

use std::str::FromStr;

use aliquot_cluster::json::{entries, string};
use aliquot_cluster::{Card, Tenant};
use aliquot_share::{Cores, InvalidValue, Memory, Share};
use serde_json::Value;

use super::keys;
use crate::refusal::Refusal;

const DEFAULT_MEMORY: &str = "aliquot.dev/default-memory";
const DEFAULT_CORES: &str = "aliquot.dev/default-cores";
const MAX_MEMORY: &str = "aliquot.dev/max-memory";
const MAX_CORES: &str = "aliquot.dev/max-cores";
const ANNOTATIONS: [&str; 4] = [DEFAULT_MEMORY, DEFAULT_CORES, MAX_MEMORY, MAX_CORES];
/// A label, because that is all that a webhook's selector can see of a namespace.
const ENFORCE: &str = "aliquot.dev/enforce";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Namespace {
    name: String,
    /// Those in aliquot's domain. They are read for each pod, so that a bad one refuses it with the reason.
    annotations: Vec<(String, String)>,
    /// Whether every container that asks for a card gets a share.
    pub is_enforced: bool,
    /// A value of that label that is neither true nor false.
    odd_label: Option<String>,
    pub ignores_hami: bool,
}

impl Namespace {
    pub fn from_json(namespace: &Value) -> Self {
        let metadata = &namespace["metadata"];
        let ours = entries(&metadata["annotations"]).filter(|(key, _)| key.starts_with(keys::DOMAIN));
        Self {
            name: string(&metadata["name"]).to_owned(),
            annotations: ours.map(|(key, value)| (key.to_owned(), string(value).to_owned())).collect(),
            is_enforced: metadata["labels"][ENFORCE] == "true",
            odd_label: crate::pod::text(&metadata["labels"][ENFORCE])
                .filter(|it| it != "true" && it != "false"),
            ignores_hami: crate::foreign::is_ignored(namespace),
        }
    }

    /// Refuses settings that cannot be used, and gives warnings for those that may surprise.
    pub fn check(&self) -> Result<Vec<String>, Refusal> {
        if let Some((key, _)) = self.annotations.iter().find(|(key, _)| !ANNOTATIONS.contains(&key.as_str()))
        {
            let advice = format!("annotation {:?}", keys::nearest(key, ANNOTATIONS));
            return Err(Refusal::UnknownKey { kind: "namespace annotation", key: key.clone(), advice });
        }
        if let Some(value) = &self.odd_label {
            return Err(Refusal::spelling(format!("label {ENFORCE}"), value, "is not true or false", true));
        }
        let (default, most) = (self.with_defaults(Share::default())?, self.maximum()?);
        let too_high = |key: &str, value: String, most: String| {
            Err(Refusal::spelling(self.field(key), &value, "is more than the namespace's maximum", most))
        };
        if let Some((default, most)) = default.cores.zip(most.cores).filter(|(default, most)| default > most)
        {
            return too_high(DEFAULT_CORES, default.to_string(), most.to_string());
        }
        let is_over = |&(default, most): &(Memory, Memory)| exceeds(default, most, &[]) == Some(true);
        if let Some((default, most)) = default.memory.zip(most.memory).filter(is_over) {
            return too_high(DEFAULT_MEMORY, default.to_string(), most.to_string());
        }
        let is_partial = !self.is_enforced && !self.annotations.is_empty();
        Ok(Vec::from_iter(is_partial.then(|| {
            format!(
                "pods that ask for a card but no share are held to this only with the label {ENFORCE}=true"
            )
        })))
    }

    /// As in a LimitRange, the maximum stands in for a missing default.
    pub fn with_defaults(&self, share: Share) -> Result<Share, Refusal> {
        let most = self.maximum()?;
        Ok(Share {
            memory: share.memory.or(self.value(DEFAULT_MEMORY)?).or(most.memory),
            cores: share.cores.or(self.value(DEFAULT_CORES)?).or(most.cores),
            ..share
        })
    }

    /// Refuses a share that would be over the maximum on any of the cards that it could have.
    pub fn hold_to_maximum(&self, tenant: &Tenant, cards: &[&Card]) -> Result<(), Refusal> {
        let (container, most) = (tenant.container.clone(), self.maximum()?);
        let over = |asked, most| {
            Err(Refusal::OverMaximum {
                container: container.clone(),
                asked,
                namespace: self.name.clone(),
                most,
            })
        };
        if let Some((asked, most)) = tenant.share.cores.zip(most.cores).filter(|(asked, most)| asked > most) {
            return over(format!("{asked} of a card's time"), most.to_string());
        }
        let Some((asked, most)) = tenant.share.memory.zip(most.memory) else { return Ok(()) };
        match exceeds(asked, most, cards) {
            Some(false) => Ok(()),
            Some(true) => {
                let worst = cards.iter().find(|&&card| exceeds(asked, most, &[card]) == Some(true));
                let on_card = worst.filter(|_| exceeds(asked, most, &[]).is_none()).map(|card| {
                    format!(", which is less on {}; {} can rule that card out", card.model, keys::CARD_MODEL)
                });
                over(format!("{asked} of memory"), format!("{most}{}", on_card.unwrap_or_default()))
            }
            None => {
                Err(Refusal::NoCardKnown { container, asked: format!("{asked} under a maximum of {most}") })
            }
        }
    }

    fn maximum(&self) -> Result<Share, Refusal> {
        Ok(Share {
            memory: self.value(MAX_MEMORY)?,
            cores: self.value::<Cores>(MAX_CORES)?,
            ..Share::default()
        })
    }

    fn value<T: FromStr<Err = InvalidValue>>(&self, key: &str) -> Result<Option<T>, Refusal> {
        let text = self.annotations.iter().find(|(known, _)| known == key).map(|(_, text)| text.parse());
        text.transpose().map_err(|source| Refusal::Value { field: self.field(key), source })
    }

    fn field(&self, key: &str) -> String {
        format!("namespace {:?}, annotation {key}", self.name)
    }
}

/// Whether `asked` is more than `most` on any of these cards. With none, a size and a part cannot be compared.
pub fn exceeds(asked: Memory, most: Memory, cards: &[&Card]) -> Option<bool> {
    match (asked, most) {
        (Memory::Size(asked), Memory::Size(most)) => Some(asked.mib() > most.mib()),
        (Memory::Part(asked), Memory::Part(most)) => Some(asked > most),
        _ => cards.iter().map(|card| card.mib_for(Some(asked)) > card.mib_for(Some(most))).max(),
    }
}
