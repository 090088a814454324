//! Reads the cards that a node offers, and matches nodes against a pod's node selector and affinity.
//!
//! Each agent lists its cards in an annotation of its node. Admission and preemption use the list to work out
//! which cards a pod could get. `kube` can match label selectors but not node selectors, so this module does.

use std::collections::BTreeMap;

use aliquot_cluster::Card;
use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::pod::PodExt;

/// Holds what the webhook needs to know of a node that has cards.
#[derive(Clone, Debug, PartialEq)]
pub struct CardNode {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub cards: Vec<Card>,
}

impl CardNode {
    /// Reads a node's metadata. Returns `None` if no agent offers a card on the node.
    pub fn from_metadata(metadata: &ObjectMeta) -> Option<Self> {
        let cards = Card::offered_by(metadata);
        (!cards.is_empty()).then(|| Self {
            name: metadata.name.clone().unwrap_or_default(),
            labels: metadata.labels.clone().unwrap_or_default(),
            cards,
        })
    }

    /// Returns whether the node satisfies a pod's node name, node selector and required node affinity.
    pub fn is_selected_by(&self, pod: &Pod) -> bool {
        let spec = pod.spec();
        let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
        let required = affinity
            .and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref());
        pod.node_name().is_none_or(|name| name == self.name)
            && spec.node_selector.iter().flatten().all(|(key, value)| self.labels.get(key) == Some(value))
            && required.is_none_or(|selector| self.matches(selector))
    }

    /// Returns whether the node satisfies at least one term of a selector.
    pub fn matches(&self, selector: &NodeSelector) -> bool {
        selector.node_selector_terms.iter().any(|term| self.matches_term(term))
    }

    fn matches_term(&self, term: &NodeSelectorTerm) -> bool {
        let on_labels = term.match_expressions.as_deref().unwrap_or_default();
        // Kubernetes allows only one field here, which is the node's name.
        let on_name = term.match_fields.as_deref().unwrap_or_default();
        let is_empty = on_labels.is_empty() && on_name.is_empty();
        !is_empty
            && on_labels.iter().all(|requirement| is_met(requirement, self.labels.get(&requirement.key)))
            && on_name.iter().all(|requirement| is_met(requirement, Some(&self.name)))
    }
}

/// Returns whether a label's value meets a requirement. The value is `None` if the node lacks the label.
fn is_met(requirement: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let listed = requirement.values.as_deref().unwrap_or_default();
    let is_listed = value.is_some_and(|value| listed.contains(value));
    let numbers = || Some((value?.parse::<i64>().ok()?, listed.first()?.parse::<i64>().ok()?));
    match requirement.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers().is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers().is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}
