//! Attach mode. Another component assigns the cards and the webhook injects the shim, so the agent only runs
//! the `publisher`, to tell the webhook and the scheduler what the node has.

use std::sync::Arc;

use anyhow::Result;

use super::offer::Offer;
use super::publisher::{ModeSteps, Publisher};
use crate::agent::Agent;
use crate::inventory::{Inventory, NodeInfo};

/// Keeps the node's cards published.
pub async fn run(agent: Arc<Agent>) -> Result<()> {
    Publisher::start(agent).await.run(AttachSteps).await
}

/// Attach mode has no requirement beyond a working driver, and no object beyond the Node.
struct AttachSteps;

impl ModeSteps for AttachSteps {
    async fn check(&mut self, _: &NodeInfo, _: &Inventory) -> Result<()> {
        Ok(())
    }

    async fn publish(&mut self, _: &NodeInfo, _: &Inventory, _: &[Offer<'_>]) -> Result<()> {
        Ok(())
    }
}
