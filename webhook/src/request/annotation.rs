//! An annotation's value: one amount, or a list such as `trainer=60%,server=8Gi`.

use std::fmt::Display;
use std::str::FromStr;

use aliquot_share::InvalidValue;
use serde_json::Value;

use super::keys;
use crate::pod::{self, name_of};
use crate::refusal::Refusal;

const MAX_BYTES: usize = 4096;
const SEPARATORS: [char; 3] = [',', ';', '\n'];
const ASSIGNMENT: [char; 2] = ['=', ':'];

pub enum Annotation<T> {
    ForAll(T),
    /// Empty if the pod does not have the annotation.
    ByContainer(Vec<(String, T)>),
}

impl<T: FromStr<Err = InvalidValue> + Copy + Display> Annotation<T> {
    pub fn read(pod: &Value, key: &str) -> Result<Self, Refusal> {
        let Some(text) = pod::text(&pod["metadata"]["annotations"][key]) else {
            return Ok(Self::absent());
        };
        let field = format!("annotation {key}");
        // Past the limit it is no list, and is refused as an overlong amount.
        if text.len() > MAX_BYTES || !text.contains(ASSIGNMENT) {
            return text.parse().map(Self::ForAll).map_err(|source| Refusal::Value { field, source });
        }

        let containers: Vec<_> = pod::containers(pod).map(name_of).collect();
        let mut amounts = Vec::<(String, T)>::new();
        for entry in entries(&text) {
            let misspelt = |fault, spelling: String| Refusal::spelling(field.clone(), entry, fault, spelling);
            let Some((name, amount)) = entry.split_once(ASSIGNMENT) else {
                let unnamed = containers.iter().find(|name| !text.contains(**name)).or(containers.first());
                return Err(misspelt(
                    "names no container, unlike the rest of the list",
                    format!("{}={entry}", unnamed.unwrap_or(&"")),
                ));
            };
            let name = name.trim_matches(|c: char| !c.is_alphanumeric()).to_lowercase();
            let amount: T = amount
                .parse()
                .map_err(|source| Refusal::Value { field: format!("{field}, container {name:?}"), source })?;
            if !containers.contains(&name.as_str()) {
                let meant = keys::nearest(&name, containers.iter().copied());
                return Err(misspelt(
                    "names a container that the pod does not have",
                    format!("{meant}={amount}"),
                ));
            }
            if amounts.iter().any(|(earlier, _)| *earlier == name) {
                return Err(misspelt("names a container for the second time", format!("{name}={amount}")));
            }
            amounts.push((name, amount));
        }
        Ok(Self::ByContainer(amounts))
    }

    pub fn absent() -> Self {
        Self::ByContainer(Vec::new())
    }

    pub fn is_for_all(&self) -> bool {
        matches!(self, Self::ForAll(_))
    }

    pub fn names(&self, container: &str) -> bool {
        !self.is_for_all() && self.value_for(container).is_some()
    }

    pub fn value_for(&self, container: &str) -> Option<T> {
        match self {
            Self::ForAll(amount) => Some(*amount),
            Self::ByContainer(amounts) => {
                amounts.iter().find(|(name, _)| name == container).map(|(_, amount)| *amount)
            }
        }
    }
}

/// Splits a list, but not at the comma in `a=1,5Gi`, so that the refusal can show what is wrong with it.
fn entries(text: &str) -> impl Iterator<Item = &str> {
    let is_inside_number = |at: usize| {
        let next = text[at + 1..].split(SEPARATORS).next().unwrap_or_default();
        text[..at].ends_with(|c: char| c.is_ascii_digit())
            && next.starts_with(|c: char| c.is_ascii_digit())
            && !next.contains(ASSIGNMENT)
    };
    let is_before_name = |at: usize| {
        let name = text[at + 1..].split_once(ASSIGNMENT).map_or("", |(name, _)| name.trim_end());
        text[..at].contains(ASSIGNMENT)
            && !name.is_empty()
            && name.chars().all(|c| c.is_alphanumeric() || c == '-')
    };
    let is_cut = move |&(at, c): &(usize, char)| {
        if c == ' ' { is_before_name(at) } else { SEPARATORS.contains(&c) && !is_inside_number(at) }
    };
    let cuts = text.char_indices().filter(is_cut).map(|(at, _)| at);
    let mut start = 0;
    let pieces = cuts.chain([text.len()]).map(move |end| &text[std::mem::replace(&mut start, end + 1)..end]);
    pieces.map(str::trim).filter(|entry| !entry.is_empty())
}
