//! `aliquot-agent` runs on each GPU node. It offers the node's cards to the cluster, prepares claims in dra
//! mode, serves metrics, and reports containers that exceed their share.
//!
//! The code has two layers. The lower one describes the node and talks to it:
//!
//! - [`inventory`] knows the cards, the pods and the Node object.
//! - [`kubelet`] serves the kubelet's gRPC calls.
//! - [`inject`] provides what containers get: the shim, and Container Device Interface (CDI) specs.
//!
//! The upper one has the long-running tasks, which share an [`Agent`] and do not import each other:
//!
//! - [`modes`] publishes the cards, and in dra mode prepares claims.
//! - [`observe`] has the metrics, the status file and the watchdog.
//!
//! A running pod needs nothing from the agent, so the agent may be killed at any moment.

#![forbid(unsafe_code)]

mod agent;
mod files;
mod inject;
mod inventory;
mod kubelet;
mod modes;
mod observe;
mod options;
mod readiness;

use std::process::ExitCode;
use std::sync::Arc;

use aliquot_cluster::{api, service};
use anyhow::Result;
use clap::Parser;

use crate::agent::Agent;
use crate::options::Options;

fn main() -> ExitCode {
    service::main("aliquot-agent", run(Options::parse()))
}

/// Runs the agent until it is told to stop, or until one of its servers fails.
async fn run(options: Options) -> Result<()> {
    let termination = service::termination()?;
    let agent = Arc::new(Agent::start(options, api::connect().await?));
    tokio::select! {
        outcome = observe::run(agent.clone()) => outcome,
        outcome = modes::run(agent) => outcome,
        () = termination => Ok(()),
    }
}
