//! Decides whether a card is offered, and how much room it has. The `publisher` calls these functions for
//! each card, and passes the offers on to the mode.

use aliquot_cluster::{Card, Room};

use crate::inventory::{CardInfo, Condition, NodeInfo};
use crate::options::Options;

/// Describes a card on which pods may book room.
pub struct Offer<'a> {
    /// This is the card as NVML reports it.
    pub info: &'a CardInfo,
    /// This is the card as the cluster sees it, with the oversubscription ratios applied.
    pub card: Card,
}

impl<'a> Offer<'a> {
    /// Works out a card's room from its size and the agent's options.
    pub fn new(info: &'a CardInfo, options: &Options) -> Self {
        // An oversubscribed card's room is a multiple of its total memory, which is the figure that operators
        // know. That way a ratio of 1.5 on a 16Gi card holds three shares of 8Gi.
        let memory = if options.memory_ratio > 1.0 { info.total } else { info.usable };
        let room = Room {
            memory_mib: (memory.mib() as f64 * options.memory_ratio) as u64,
            cores: (100.0 * options.cores_ratio).round() as u64,
            seats: options.pods_per_card,
        };
        let card = Card {
            uuid: info.uuid.to_string(),
            model: info.model.clone(),
            usable_mib: info.usable.mib(),
            room,
        };
        Self { info, card }
    }

    /// Returns what the card adds to the node's totals, if the webhook assumed cards of `assumed_card_mib`.
    ///
    /// The webhook charges a percentage as a part of the largest card that the pod could get. A
    /// smaller card is scaled up to that size here. Otherwise the node's total would run out
    /// while its cards were half empty.
    pub fn room_in_totals(&self, assumed_card_mib: u64) -> Room {
        let Card { room, usable_mib, .. } = self.card;
        let memory_mib = room.memory_mib.saturating_mul(assumed_card_mib.max(usable_mib)) / usable_mib.max(1);
        Room { memory_mib, ..room }
    }
}

/// Returns why a card is not offered, as the rest of a sentence that starts with the card's name.
/// Returns `None` if the card can be offered.
pub fn reason_to_withhold(card: &CardInfo, node: &NodeInfo) -> Option<String> {
    match &card.condition {
        Condition::Failed(cause) => Some(format!("is withdrawn: {cause}")),
        Condition::Mig => Some("is in MIG mode, and is left alone".into()),
        Condition::NoMemoryFigures => Some(
            "is left alone: NVML has no figures for its memory, as on a card with unified memory or a driver before 510"
                .into(),
        ),
        Condition::Healthy if node.cordoned_cards.contains(&card.uuid) => Some("is cordoned".into()),
        Condition::Healthy => None,
    }
}
