//! `aliquot-agent`, one for each node: publishes its cards, prepares claims, and watches the tenants.
//!
//! `driver` surveys the cards each second and `pods` follows the node's pods. Everything else is worked out
//! from those two. Running pods need nothing from the agent, so it can stop at any instruction.

#![forbid(unsafe_code)]

mod claims;
mod driver;
mod files;
mod http;
mod kubelet;
mod metrics;
mod options;
mod pods;
mod publish;
mod readiness;
mod tenants;
mod watchdog;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use aliquot_cluster::{Mode, api, service};
use anyhow::Result;
use clap::Parser;
use kube::Client;
use tokio::sync::watch;

use crate::driver::Survey;
use crate::options::Options;
use crate::pods::Pods;
use crate::readiness::Readiness;
use crate::watchdog::Observations;

/// What the agent's tasks share.
pub struct Agent {
    options: Options,
    client: Client,
    survey: watch::Receiver<Arc<Survey>>,
    must_let_driver_go: Arc<AtomicBool>,
    pods: Pods,
    observations: parking_lot::Mutex<Observations>,
    readiness: Readiness,
}

impl Agent {
    fn survey(&self) -> Arc<Survey> {
        self.survey.borrow().clone()
    }
}

fn main() -> ExitCode {
    service::main("aliquot-agent", run(Options::parse()))
}

async fn run(options: Options) -> Result<()> {
    let termination = service::termination()?;
    let client = api::connect().await?;
    let must_let_driver_go = Arc::<AtomicBool>::default();
    let agent = Arc::new(Agent {
        survey: driver::start(options.nvml_places(), must_let_driver_go.clone()),
        must_let_driver_go,
        pods: Pods::follow(&client, &options.node),
        observations: Default::default(),
        readiness: Readiness::new(options.mode),
        options,
        client,
    });
    let serve_kubelet = async {
        match agent.options.mode {
            Mode::Dra => kubelet::serve(claims::Claims::start(agent.clone()).await?).await,
            Mode::Attach => std::future::pending().await,
        }
    };
    tokio::spawn(publish::keep_published(agent.clone()));
    tokio::spawn(watchdog::keep_watch(agent.clone()));
    tokio::select! {
        outcome = http::serve(agent.clone()) => outcome,
        outcome = serve_kubelet => outcome,
        () = termination => Ok(()),
    }
}
