//! Evicts pods of lower priority to make room on a card for a pending pod. Kubernetes' scheduler preempts for
//! ordinary resources, but not for the devices in a claim.
//!
//! Once a second, the replica that holds the Lease (`leader`) runs one round of the `preemptor`. A round
//! reads the cached pods and claims (`watched`), fetches the details of the most promising nodes (`fetch`),
//! and carries out the cheapest plan (`evict`). Two pure modules decide: `victims` chooses the pods to evict
//! from a node's cards, and `fit` checks that the pending pod could then run on that node.

mod evict;
mod fetch;
mod fit;
mod leader;
mod preemptor;
mod victims;
mod watched;

use std::time::Duration;

use aliquot_cluster::service::FailureLog;
use anyhow::{Context, Result};

use self::leader::Election;
use self::preemptor::Preemptor;
use self::watched::Watched;
use crate::cluster::Cluster;

/// The controller pauses for this long between rounds.
const PERIOD: Duration = Duration::from_secs(1);

/// Starts the controller. `reads_hami` says whether HAMi's lists of models and UUIDs restrict a pod's cards.
pub fn start(cluster: &Cluster, reads_hami: bool) {
    let (client, nodes) = (cluster.client.clone(), cluster.nodes.clone());
    let mut election = Election::new(cluster);
    tokio::spawn(async move {
        let watched = Watched::start(&client, nodes).await;
        let mut preemptor = Preemptor::new(client, watched, reads_hami);
        let mut failures = FailureLog::default();
        loop {
            tokio::time::sleep(PERIOD).await;
            failures.report(run_round_if_leader(&mut election, &mut preemptor).await);
        }
    });
}

/// Runs one round, and cuts it short before another replica could become the leader.
async fn run_round_if_leader(election: &mut Election, preemptor: &mut Preemptor) -> Result<()> {
    match election.time_as_leader().await.context("cannot take part in the leader election")? {
        Some(time) => {
            tokio::time::timeout(time, preemptor.run_round()).await.context("preemption took too long")?
        }
        None => Ok(()),
    }
}
