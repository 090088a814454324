//! Gathers the advice for every container into one report. The structs here define the output of `--json`.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_share::Bytes;
use serde::Serialize;

use super::fit::{self, Reason, Rules};
use super::history::{CardShare, ContainerId, History, Record};
use super::packing;

/// Holds the advice for all the chosen workloads.
#[derive(Serialize)]
pub struct Report {
    pub workloads: Vec<Workload>,
    /// This is `None` if no container is running, or if the cards' metrics are missing.
    pub cards: Option<CardCounts>,
}

/// Holds the advice for one workload, such as a Deployment.
#[derive(Serialize)]
pub struct Workload {
    pub namespace: String,
    pub workload: String,
    pub containers: Vec<Advice>,
    /// The new value of each annotation that would change.
    pub annotations: BTreeMap<&'static str, String>,
}

/// Holds one container's usage, and the share that is advised for it.
#[derive(Serialize)]
pub struct Advice {
    pub container: String,
    #[serde(flatten)]
    pub record: Record,
    pub advised: CardShare,
    pub reason: Reason,
}

/// Compares the cards that the running pods use with the cards that they would need.
#[derive(Serialize)]
pub struct CardCounts {
    pub in_use: usize,
    /// The cards needed if the pods keep their shares, and are packed tightly.
    pub packed_as_they_are: usize,
    /// The cards needed if the pods take the advised shares, and are packed tightly.
    pub packed_as_advised: usize,
    /// `in_use` less `packed_as_advised`. It is negative if the advice needs more cards.
    pub saved: i64,
}

impl Report {
    /// Advises the chosen containers. The count of cards includes all the others too, with their present shares.
    pub fn new(history: &History, rules: Rules, is_chosen: impl Fn(&ContainerId) -> bool) -> Self {
        let mut workloads = BTreeMap::<_, Vec<Advice>>::new();
        let mut advised_shares = BTreeMap::new();
        for (id, record) in history.records.iter().filter(|(id, _)| is_chosen(id)) {
            let largest_card = history.largest_card_of(id).or(rules.largest_card);
            let (advised, reason) = fit::advise(record, Rules { largest_card, ..rules });
            advised_shares.insert(id, advised);
            let advice = Advice { container: id.container.clone(), record: record.clone(), advised, reason };
            workloads.entry((&id.namespace, &id.workload)).or_default().push(advice);
        }
        let workloads = workloads.into_iter().map(|((namespace, workload), containers)| Workload {
            namespace: namespace.clone(),
            workload: workload.clone(),
            annotations: changed_annotations(&containers),
            containers,
        });
        Self { workloads: workloads.collect(), cards: count_cards(history, &advised_shares) }
    }
}

fn changed_annotations(containers: &[Advice]) -> BTreeMap<&'static str, String> {
    let memory = |share: CardShare| share.memory.map(|size| Bytes::from_mib(size.mib()).to_string());
    let cores = |share: CardShare| share.cores.map(|cores| format!("{cores}%"));
    [
        ("aliquot.dev/memory", new_value(containers, memory)),
        ("aliquot.dev/cores", new_value(containers, cores)),
    ]
    .into_iter()
    .filter_map(|(key, value)| Some((key, value?)))
    .collect()
}

/// Returns an annotation's new value, or `None` if no container's amount changes. The value replaces the whole
/// annotation, so it also lists the containers whose amounts stay the same.
fn new_value(containers: &[Advice], amount: impl Fn(CardShare) -> Option<String>) -> Option<String> {
    let has_changed = containers.iter().any(|advice| amount(advice.advised) != amount(advice.record.share));
    let entry = |advice: &Advice| Some(format!("{}={}", advice.container, amount(advice.advised)?));
    has_changed.then(|| containers.iter().filter_map(entry).collect::<Vec<_>>().join(","))
}

fn count_cards(history: &History, advised_shares: &BTreeMap<&ContainerId, CardShare>) -> Option<CardCounts> {
    let occupied = history.placements.iter().map(|placement| &placement.card);
    let in_use = occupied.filter(|card| history.cards.contains_key(*card)).collect::<BTreeSet<_>>().len();
    let present = |id: &ContainerId| history.records.get(id).map(|record| record.share).unwrap_or_default();
    let advised = |id: &ContainerId| advised_shares.get(id).copied().unwrap_or_else(|| present(id));
    let packed_as_advised = packing::cards_needed(history, advised);
    (in_use > 0).then(|| CardCounts {
        in_use,
        packed_as_they_are: packing::cards_needed(history, present),
        packed_as_advised,
        saved: in_use as i64 - packed_as_advised as i64,
    })
}
