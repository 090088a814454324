//! Parses the value of a share's annotation: one amount, or a list such as `trainer=60%,server=8Gi`.
//!
//! People type these by hand, so a list may use any usual separator, spacing and case. The `share` crate
//! parses each amount.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;
use std::str::FromStr;

use aliquot_share::InvalidValue;
use k8s_openapi::api::core::v1::Pod;

use super::keys;
use super::pod::PodExt;
use crate::refusal::Refusal;

/// Splitting a list takes quadratic time, so a longer value is never treated as a list.
const MAX_LIST_BYTES: usize = 4096;
/// These characters separate a list's entries. So does a space before the next container's name.
const SEPARATORS: [char; 3] = [',', ';', '\n'];
/// These characters separate a container's name from its amount.
const ASSIGNMENT: [char; 2] = ['=', ':'];

/// Holds the parsed value of one annotation.
pub enum Annotation<T> {
    /// The annotation gives one amount, and names no container.
    ForAll(T),
    /// The annotation gives an amount for each container that it names. An absent annotation names none.
    ByContainer(BTreeMap<String, T>),
}

impl<T: FromStr<Err = InvalidValue> + Copy + Display> Annotation<T> {
    /// Parses the pod's annotation `key`, and checks that each container that it names exists.
    pub fn read(pod: &Pod, key: &str) -> Result<Self, Refusal> {
        let Some(text) = pod.annotation(key) else { return Ok(Self::absent()) };
        let field = format!("annotation {key}");
        if text.len() > MAX_LIST_BYTES || !text.contains(ASSIGNMENT) {
            return text.parse().map(Self::ForAll).map_err(|source| Refusal::InvalidAmount { field, source });
        }

        let containers: HashSet<_> = pod.user_container_names().collect();
        let mut amounts = BTreeMap::new();
        for entry in split_list(text) {
            let bad_value =
                |fault, suggestion: String| Refusal::bad_value(field.clone(), entry, fault, suggestion);
            let Some((name, amount)) = entry.split_once(ASSIGNMENT) else {
                let unnamed = pod.user_container_names().min_by_key(|name| text.contains(name));
                let suggestion = format!("{}={entry}", unnamed.unwrap_or_default());
                return Err(bad_value("names no container, unlike the rest of the list", suggestion));
            };
            let name = name.trim_matches(|c: char| !c.is_alphanumeric()).to_lowercase();
            let amount: T = amount.parse().map_err(|source| Refusal::InvalidAmount {
                field: format!("{field}, container {name:?}"),
                source,
            })?;
            if !containers.contains(name.as_str()) {
                let suggestion = format!("{}={amount}", keys::nearest(&name, pod.user_container_names()));
                return Err(bad_value("names a container that the pod does not have", suggestion));
            }
            if amounts.contains_key(&name) {
                return Err(bad_value("names a container for the second time", format!("{name}={amount}")));
            }
            amounts.insert(name, amount);
        }
        Ok(Self::ByContainer(amounts))
    }

    /// Returns the value of an annotation that the pod does not have.
    pub fn absent() -> Self {
        Self::ByContainer(BTreeMap::new())
    }

    /// Returns whether the annotation gives one amount without naming a container.
    pub fn is_for_all(&self) -> bool {
        matches!(self, Self::ForAll(_))
    }

    /// Returns whether the annotation is a list that has an entry for this container.
    pub fn names(&self, container: &str) -> bool {
        !self.is_for_all() && self.value_for(container).is_some()
    }

    /// Returns the amount that applies to a container, if it gets a share.
    pub fn value_for(&self, container: &str) -> Option<T> {
        match self {
            Self::ForAll(amount) => Some(*amount),
            Self::ByContainer(amounts) => amounts.get(container).copied(),
        }
    }
}

/// Splits a list into its entries, trimmed, and leaves out empty ones.
fn split_list(text: &str) -> Vec<&str> {
    let mut entries = Vec::new();
    let mut start = 0;
    for (at, character) in text.char_indices() {
        let (before, after) = (&text[..at], &text[at + character.len_utf8()..]);
        let ends_entry = match character {
            ' ' => before.contains(ASSIGNMENT) && starts_with_name(after),
            _ => SEPARATORS.contains(&character) && !is_inside_number(before, after),
        };
        if ends_entry {
            entries.push(text[start..at].trim());
            start = at + 1;
        }
    }
    entries.push(text[start..].trim());
    entries.retain(|entry| !entry.is_empty());
    entries
}

/// Returns whether `text` starts with a container's name and an assignment, as `server=8Gi` does.
fn starts_with_name(text: &str) -> bool {
    let name = text.split_once(ASSIGNMENT).map_or("", |(name, _)| name.trim_end());
    !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '-')
}

/// Returns whether the separator between two texts is a decimal comma, as in `a=1,5Gi`. The list is not split
/// there, so that the refusal can quote the whole amount and suggest `1.5Gi`.
fn is_inside_number(before: &str, after: &str) -> bool {
    let next_entry = after.split(SEPARATORS).next().unwrap_or_default();
    before.ends_with(|c: char| c.is_ascii_digit())
        && next_entry.starts_with(|c: char| c.is_ascii_digit())
        && !next_entry.contains(ASSIGNMENT)
}
