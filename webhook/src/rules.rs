//! The operator's choices.

use aliquot_cluster::{Card, Mode, Room};
use aliquot_share::Memory;
use serde_json::Value;

use crate::request::{Placement, resource};
use crate::{foreign, pod};

#[derive(clap::Args)]
#[group(id = "rules")]
pub struct Rules {
    /// Who hands out the cards
    #[arg(long, value_enum, default_value_t)]
    pub mode: Mode,
    /// The aliquot image, from which a pod's init container copies the library
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub image: String,
    /// The resource through which pods ask for cards. Attach mode adds it, and dra mode replaces it
    #[arg(long, value_name = "NAME", default_value = "nvidia.com/gpu")]
    pub card_resource: String,
    /// The RuntimeClass for pods that have none, if NVIDIA's runtime is not the default
    #[arg(long, value_name = "NAME")]
    pub runtime_class: Option<String>,
    /// The scheduler profile for pods with a share that name none
    #[arg(long, value_name = "NAME")]
    pub scheduler_name: Option<String>,
    /// Write each share into its container's resources, where quotas count it. Nodes need the agent
    #[arg(long)]
    pub write_resources: bool,
    /// Undo any change to aliquot's init container, and hide cards from a pod's other containers
    #[arg(long)]
    pub strict: bool,
    /// Where shares go in dra mode, unless a pod says otherwise: pack, spread or any
    #[arg(long, value_name = "HOW", default_value = "pack")]
    pub placement: Placement,
    /// A kind of card that an autoscaler can add, with its usable memory
    #[arg(long = "expected-card", value_name = "MODEL=SIZE", value_parser = expected_card)]
    pub expected_cards: Vec<Card>,
    #[command(flatten)]
    pub foreign: foreign::Options,
}

impl Rules {
    /// A MIG instance always comes from NVIDIA's device plugin.
    pub fn mode_for(&self, pod: &Value) -> Mode {
        if pod::containers(pod).any(resource::asks_for_mig) { Mode::Attach } else { self.mode }
    }
}

fn expected_card(text: &str) -> Result<Card, String> {
    let (model, size) = text.rsplit_once('=').ok_or("write MODEL=SIZE, such as \"NVIDIA L4=22Gi\"")?;
    let Memory::Size(size) = size.parse().map_err(|error| format!("{error}"))? else {
        return Err("a card's size is no percentage".into());
    };
    Ok(Card {
        model: model.trim().to_owned(),
        usable_mib: size.mib(),
        room: Room { memory_mib: size.mib(), cores: 100, seats: 1 },
        ..Card::default()
    })
}
