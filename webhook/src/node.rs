//! The nodes that have cards, and which of them a pod asks to be on.

use aliquot_cluster::json::{entries, items, string};
use aliquot_cluster::{Card, names};
use serde_json::Value;

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: String,
    pub labels: Value,
    pub cards: Vec<Card>,
}

impl Node {
    /// Nothing, if no agent offers cards there.
    pub fn from_json(node: &Value) -> Option<Self> {
        let metadata = &node["metadata"];
        let cards: Vec<Card> =
            serde_json::from_str(metadata["annotations"][names::NODE_CARDS].as_str()?).ok()?;
        let name = string(&metadata["name"]).to_owned();
        (!cards.is_empty()).then(|| Self { name, labels: metadata["labels"].clone(), cards })
    }

    /// Whether it meets a pod's node name, node selector and required node affinity.
    pub fn is_selected_by(&self, pod: &Value) -> bool {
        let spec = &pod["spec"];
        let affinity = &spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        spec["nodeName"].as_str().is_none_or(|name| name.is_empty() || name == self.name)
            && entries(&spec["nodeSelector"]).all(|(key, value)| self.labels[key] == *value)
            && (affinity.is_null() || self.meets(affinity))
    }

    /// Whether it meets a NodeSelector.
    pub fn meets(&self, selector: &Value) -> bool {
        items(&selector["nodeSelectorTerms"]).iter().any(|term| {
            let (labels, fields) = (items(&term["matchExpressions"]), items(&term["matchFields"]));
            labels.len() + fields.len() > 0
                && labels.iter().all(|it| holds(it, self.labels[string(&it["key"])].as_str()))
                && fields.iter().all(|it| holds(it, Some(&self.name)))
        })
    }
}

/// Whether a selector's requirement holds for a label's value.
pub fn holds(requirement: &Value, label: Option<&str>) -> bool {
    let values = items(&requirement["values"]);
    let is_listed = label.is_some_and(|label| values.iter().any(|value| value == label));
    let numbers = || Some((label?.parse::<i64>().ok()?, values.first()?.as_str()?.parse::<i64>().ok()?));
    match string(&requirement["operator"]) {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => label.is_some(),
        "DoesNotExist" => label.is_none(),
        "Gt" => numbers().is_some_and(|(label, bound)| label > bound),
        "Lt" => numbers().is_some_and(|(label, bound)| label < bound),
        _ => false,
    }
}
