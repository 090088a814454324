//! `aliquot-webhook`: the admission webhook that gives annotated pods their share, and the controllers
//! that a cluster needs only one of.
//!
//! `request` reads what a pod asks for, `attach` or `dra` changes the pod, and `admit` joins them. All are
//! pure. Pods stay plain JSON throughout, so fields that this build does not know survive.

#![forbid(unsafe_code)]

mod admit;
mod attach;
mod certificate;
mod cluster;
mod dra;
mod foreign;
mod guard;
mod marks;
mod node;
mod pod;
mod preemption;
mod refusal;
mod request;
mod review;
mod rules;
mod server;
mod templates;
mod uninstall;
mod update;

use std::process::ExitCode;

use aliquot_cluster::{Mode, service};
use anyhow::{Result, ensure};
use clap::Parser;

use crate::cluster::Cluster;
use crate::review::Reviewer;

/// Gives pods that ask for a share of an NVIDIA card the library and the policy that enforce it.
#[derive(Parser)]
#[command(version, args_override_self = true)]
struct Options {
    #[command(flatten)]
    server: server::Options,
    #[command(flatten)]
    certificate: certificate::Options,
    #[command(flatten)]
    cluster: cluster::Options,
    #[command(flatten)]
    rules: rules::Rules,
    /// In dra mode, evict pods of lower priority to make room on a card
    #[arg(long, requires = "namespace")]
    preempt: bool,
    /// Serve nothing, and fail if a pod still needs the agent in order to end
    #[arg(long)]
    check_uninstall: bool,
}

fn main() -> ExitCode {
    service::main("aliquot-webhook", run(Options::parse()))
}

async fn run(options: Options) -> Result<()> {
    if options.check_uninstall {
        return uninstall::check().await;
    }
    let cluster = Cluster::join(options.cluster, options.rules.mode).await?;
    ensure!(
        cluster.is_some() || (options.rules.mode == Mode::Attach && !options.rules.write_resources),
        "--mode dra and --write-resources need the cluster's cards: give --namespace too"
    );
    if let Some(cluster) = cluster.as_ref().filter(|_| options.preempt && options.rules.mode == Mode::Dra) {
        preemption::start(cluster, options.rules.foreign.compatibility);
    }
    let tls = certificate::keep_fresh(options.certificate, cluster.as_ref()).await?;
    server::serve(options.server, tls, Reviewer { rules: options.rules, cluster }).await
}
