//! Which cards a pod will have, and which of those it prefers.

use std::str::FromStr;

use aliquot_cluster::Card;
use aliquot_cluster::names::DRIVER;
use aliquot_share::Switch;
use serde_json::{Value, json};

use super::keys;
use crate::pod;
use crate::refusal::Refusal;

/// A claim's selector is limited in length and in cost.
const MAX_LIST_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// On the fullest card that has room.
    Pack,
    /// On the emptiest card.
    Spread,
    /// Wherever the scheduler looks first.
    Any,
}

impl FromStr for Placement {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match words(text).concat().as_str() {
            "pack" | "binpack" => Ok(Self::Pack),
            "spread" => Ok(Self::Spread),
            "any" => Ok(Self::Any),
            _ => Err("is not pack, spread or any"),
        }
    }
}

#[derive(Debug, Default)]
pub struct Choice {
    pub placement: Option<Placement>,
    pub is_exclusive: bool,
    /// A card must pass each.
    filters: Vec<Filter>,
    /// The annotations that this was read from.
    pub keys: Vec<&'static str>,
}

#[derive(Debug)]
struct Filter {
    /// Whether a card must match one of the patterns, or none of them.
    is_wanted: bool,
    patterns: Vec<Pattern>,
}

#[derive(Debug)]
enum Pattern {
    /// The model has each of these as a word, so that A10 is no A100.
    Words(Vec<String>),
    /// The model has this anywhere, as HAMi reads it.
    Substring(String),
    Uuid(String),
}

/// In lower case, with nothing that a regular expression would read.
fn words(text: &str) -> Vec<String> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.map(str::to_ascii_lowercase).collect()
}

impl Choice {
    pub fn read(pod: &Value, reads_hami: bool) -> Result<Self, Refusal> {
        let annotation = |key| pod::text(&pod["metadata"]["annotations"][key]);
        let field = |key| format!("annotation {key}");
        let mut choice = Self::default();

        if let Some(text) = annotation(keys::PLACEMENT) {
            let meant = keys::nearest(&text, ["pack", "spread", "any"]);
            let misspelt = |fault| Refusal::spelling(field(keys::PLACEMENT), &text, fault, meant);
            choice.placement = Some(text.parse().map_err(misspelt)?);
            choice.keys.push(keys::PLACEMENT);
        }
        if let Some(text) = annotation(keys::EXCLUSIVE) {
            let invalid = |source| Refusal::Value { field: field(keys::EXCLUSIVE), source };
            choice.is_exclusive = text.parse::<Switch>().map_err(invalid)?.0;
            choice.keys.extend(choice.is_exclusive.then_some(keys::EXCLUSIVE));
        }

        let by_words: fn(&str) -> Pattern = |text| Pattern::Words(words(text));
        let by_substring = |text: &str| Pattern::Substring(text.to_ascii_lowercase());
        let by_uuid = |text: &str| Pattern::Uuid(text.to_ascii_lowercase());
        let lists = [
            (keys::CARD_MODEL, true, by_words),
            ("nvidia.com/use-gputype", true, by_substring),
            ("nvidia.com/nouse-gputype", false, by_substring),
            ("nvidia.com/use-gpuuuid", true, by_uuid),
            ("nvidia.com/nouse-gpuuuid", false, by_uuid),
        ];
        for (key, is_wanted, pattern) in lists.into_iter().take(if reads_hami { usize::MAX } else { 1 }) {
            let Some(text) = annotation(key) else { continue };
            let entries = text.split([',', ';', '\n']).map(str::trim).filter(|it| !words(it).is_empty());
            let patterns: Vec<_> = entries.take(MAX_LIST_BYTES).map(pattern).collect();
            if text.len() > MAX_LIST_BYTES || (patterns.is_empty() && key == keys::CARD_MODEL) {
                return Err(Refusal::spelling(field(key), &text, "is empty or over 1 KiB", "A100,H100"));
            }
            if !patterns.is_empty() {
                choice.filters.push(Filter { is_wanted, patterns });
                choice.keys.push(key);
            }
        }
        Ok(choice)
    }

    pub fn allows(&self, card: &Card) -> bool {
        let matches = |pattern: &Pattern| match pattern {
            Pattern::Words(wanted) => {
                let present = words(&card.model);
                wanted.iter().all(|word| present.contains(word))
            }
            Pattern::Substring(part) => card.model.to_ascii_lowercase().contains(part),
            Pattern::Uuid(uuid) => card.uuid.eq_ignore_ascii_case(uuid),
        };
        self.filters.iter().all(|filter| filter.patterns.iter().any(matches) == filter.is_wanted)
    }

    /// The same test as [`Self::allows`], as the scheduler's CEL. A JSON string is a CEL string too.
    pub fn selectors(&self) -> Vec<String> {
        let attribute = |name| format!("device.attributes[{DRIVER:?}].{name}.lowerAscii()");
        let test = |pattern: &Pattern| match pattern {
            Pattern::Words(words) => {
                let has = |word| format!("m.matches('(^|[^a-z0-9]){word}($|[^a-z0-9])')");
                Vec::from_iter(words.iter().map(has)).join(" && ")
            }
            Pattern::Substring(part) => format!("m.contains({})", json!(part)),
            Pattern::Uuid(uuid) => format!("m == {}", json!(uuid)),
        };
        let selector = |Filter { is_wanted, patterns }: &Filter| {
            let subject = attribute(if matches!(patterns[0], Pattern::Uuid(_)) { "uuid" } else { "model" });
            let (not, tests) = (if *is_wanted { "" } else { "!" }, Vec::from_iter(patterns.iter().map(test)));
            format!("cel.bind(m, {subject}, {not}({}))", tests.join(" || "))
        };
        self.filters.iter().map(selector).collect()
    }
}
