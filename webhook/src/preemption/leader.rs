//! The Lease that lets one replica act at a time. Each goes by its own clock, never by the other's.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use aliquot_cluster::api;
use aliquot_cluster::json::string;
use k8s_openapi::api::coordination::v1 as coordination;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, DynamicObject, Patch, PatchParams};
use serde_json::json;

use crate::cluster::Cluster;

const DURATION: Duration = Duration::from_secs(20);
const RENEWAL: Duration = Duration::from_secs(3);
/// The holder stops this long before another may start.
const MARGIN: Duration = Duration::from_secs(3);

pub struct Lease {
    leases: Api<DynamicObject>,
    name: String,
    identity: String,
    /// When it was last asked for, and whether it was then held.
    asked: Option<(Instant, bool)>,
    /// The Lease's latest version, and since when it has had that.
    seen: (String, Instant),
}

impl Lease {
    pub fn new(cluster: &Cluster) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_default();
        Self {
            leases: api::of::<coordination::Lease>(&cluster.client, Some(&cluster.own_namespace)),
            name: cluster.own_name.clone(),
            identity: format!("{host}_{:016x}", RandomState::new().hash_one(0)),
            asked: None,
            seen: (String::new(), Instant::now()),
        }
    }

    /// For how long this replica may act, if it may.
    pub async fn hold(&mut self) -> kube::Result<Option<Duration>> {
        if self.asked.is_none_or(|(when, _)| when.elapsed() > RENEWAL) {
            self.asked = Some((Instant::now(), self.take().await?));
        }
        let held = self.asked.filter(|&(_, is_held)| is_held);
        Ok(held.and_then(|(when, _)| (DURATION - MARGIN).checked_sub(when.elapsed())))
    }

    async fn take(&mut self) -> kube::Result<bool> {
        let lease = api::to_json(self.leases.get(&self.name).await?);
        let (version, holder) =
            (string(&lease["metadata"]["resourceVersion"]), string(&lease["spec"]["holderIdentity"]));
        if self.seen.0 != version {
            self.seen = (version.to_owned(), Instant::now());
        }
        if !holder.is_empty() && holder != self.identity && self.seen.1.elapsed() < DURATION {
            return Ok(false);
        }
        let renewed = format!("{:.6}", Timestamp::now());
        let spec = json!({ "holderIdentity": self.identity, "leaseDurationSeconds": DURATION.as_secs(), "renewTime": renewed });
        let change = json!({ "metadata": { "resourceVersion": version }, "spec": spec });
        match self.leases.patch(&self.name, &PatchParams::default(), &Patch::Merge(change)).await {
            Err(error) if api::status_of(&error) == Some(409) => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }
}
