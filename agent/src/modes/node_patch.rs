//! Works out what the `publisher` must write to the Node object. The webhook reads the list of cards from an
//! annotation there. The scheduler counts pods' requests against the totals, which are extended resources.

use std::collections::BTreeMap;

use aliquot_cluster::names::NODE_CARDS;
use aliquot_cluster::{Card, Room};
use k8s_openapi::api::core::v1::{Node, NodeStatus};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde_json::json;

use crate::inventory::{NodeInfo, TOTAL_RESOURCES};

/// Returns a merge patch that gives the node these cards and totals, or `None` if the node has them already.
/// If `totals` is `None`, the node keeps the totals that it has.
pub fn node_patch(node: &NodeInfo, cards: &[&Card], totals: Option<Room>) -> Option<Node> {
    let mut patch = Node::default();

    let annotation = json!(cards).to_string();
    let has_never_offered_a_card = cards.is_empty() && node.cards_annotation.is_empty();
    if node.cards_annotation != annotation && !has_never_offered_a_card {
        patch.metadata.annotations = Some([(NODE_CARDS.to_owned(), annotation)].into());
    }

    if let Some(Room { memory_mib, cores, seats }) = totals {
        let amounts = [memory_mib, cores, seats];
        // A kubelet sets these to zero when it registers again, and this comparison is what restores them.
        if node.capacity != amounts.map(Some) || node.allocatable != amounts.map(Some) {
            let quantities = amounts.map(|amount| Quantity(amount.to_string()));
            let resources: BTreeMap<_, _> =
                TOTAL_RESOURCES.map(str::to_owned).into_iter().zip(quantities).collect();
            patch.status = Some(NodeStatus {
                capacity: Some(resources.clone()),
                allocatable: Some(resources),
                ..NodeStatus::default()
            });
        }
    }
    (patch != Node::default()).then_some(patch)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOM: Room = Room { memory_mib: 8000, cores: 100, seats: 50 };
    const ANNOTATION: &str =
        r#"[{"model":"A","room":{"cores":100,"memoryMib":8000,"seats":50},"usableMib":8000,"uuid":"GPU-1"}]"#;

    fn card() -> Card {
        Card { uuid: "GPU-1".into(), model: "A".into(), usable_mib: 8000, room: ROOM }
    }

    fn published_node() -> NodeInfo {
        let totals = [8000, 100, 50].map(Some);
        NodeInfo {
            cards_annotation: ANNOTATION.into(),
            capacity: totals,
            allocatable: totals,
            ..NodeInfo::default()
        }
    }

    #[test]
    fn a_new_node_gets_the_cards_and_the_totals_and_nothing_else() {
        let totals =
            json!({ "aliquot.dev/memory-mib": "8000", "aliquot.dev/cores": "100", "aliquot.dev/gpu": "50" });
        let expected = json!({
            "apiVersion": "v1", "kind": "Node",
            "metadata": { "annotations": { "node.aliquot.dev/cards": ANNOTATION } },
            "status": { "capacity": totals, "allocatable": totals },
        });
        assert_eq!(json!(node_patch(&NodeInfo::default(), &[&card()], Some(ROOM))), expected);
    }

    #[test]
    fn a_node_that_is_up_to_date_or_has_never_had_a_card_is_not_written() {
        assert_eq!(node_patch(&published_node(), &[&card()], Some(ROOM)), None);
        assert_eq!(node_patch(&NodeInfo::default(), &[], None), None);
    }

    #[test]
    fn the_cards_can_be_withdrawn_while_the_totals_stay() {
        let patch = node_patch(&published_node(), &[], None).unwrap();
        assert_eq!(patch.metadata.annotations.unwrap()[NODE_CARDS], "[]");
        assert_eq!(patch.status, None);
    }
}
