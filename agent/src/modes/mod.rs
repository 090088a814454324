//! Offers the node's cards to the cluster, in the way that `--mode` selects.
//!
//! Both modes run the [`publisher`], which chooses the cards to offer and writes them to the
//! Node object. That is all that [`attach`] mode does. [`dra`] mode also publishes
//! ResourceSlices, and prepares claims for the kubelet.

mod attach;
mod dra;
mod node_patch;
mod offer;
mod publisher;

use std::sync::Arc;

use aliquot_cluster::Mode;
use anyhow::Result;

use crate::agent::Agent;

/// Runs the chosen mode. It returns only if the mode cannot go on.
pub async fn run(agent: Arc<Agent>) -> Result<()> {
    match agent.options.mode {
        Mode::Attach => attach::run(agent).await,
        Mode::Dra => dra::run(agent).await,
    }
}
