//! States the limits that result from all of a process's policies and variables together.
//!
//! [`aliquot_share::effective`] computes them, as it does for the shim. This module only puts them into words.

use aliquot_share::effective::{CardFacts, EffectiveLimits, Sources};
use aliquot_share::{Bytes, Percent, Priority, Uuid};

use super::finding::Finding;
use crate::host::cards::Cards;
use crate::host::tenants;
use crate::output;

/// A card of which nothing is known. It gets the tightest of the limits that are set for single cards.
const UNKNOWN_CARD: CardFacts = CardFacts { uuid: Uuid(0), index: None, total: Bytes(1 << 40) };

/// Holds the rows that describe a process's limits.
pub struct Limits {
    pub findings: Vec<Finding>,
    /// Whether the limits hold the process back at all. A share of the whole card's time does not.
    pub restrain: bool,
}

/// Describes the calling process's limits on each card that NVML lists.
pub fn on_each_card(sources: &Sources) -> Limits {
    let cards = Cards::open(None).and_then(|cards| cards.read()).unwrap_or_default();
    if cards.is_empty() {
        return on_any_card(sources);
    }
    let (mut findings, mut restrain) = (Vec::new(), false);
    for card in cards {
        let limits = tenants::own_limits(sources, &card.status);
        let text = match limits.cap {
            _ if limits.is_denied => "may not be used".into(),
            Some(cap) => format!("memory {}, {}", output::size(cap), describe_time(&limits)),
            None => format!("no memory limit, {}", describe_time(&limits)),
        };
        findings.push(Finding::ok("limits", format!("card {}: {text}", card.status.index)));
        restrain |= restrains(&limits);
    }
    Limits { findings, restrain }
}

/// Describes the limits of a process whose cards are unknown. The cap cannot be given as a figure, because a
/// percentage and a size can be compared only on a known card.
pub fn on_any_card(sources: &Sources) -> Limits {
    let limits = sources.on_card(UNKNOWN_CARD);
    let memory = if limits.cap.is_some() { "the smallest memory limit above" } else { "no memory limit" };
    let finding = Finding::ok("limits", format!("{memory}, {}", describe_time(&limits)));
    Limits { findings: vec![finding], restrain: restrains(&limits) }
}

fn describe_time(limits: &EffectiveLimits) -> String {
    output::time_share(limits.cores.first(), limits.qos)
}

fn restrains(limits: &EffectiveLimits) -> bool {
    limits.is_denied
        || limits.cap.is_some()
        || limits.cores.iter().any(|cores| cores.0 < Percent::ALL)
        || limits.qos.priority == Priority::Low
}
