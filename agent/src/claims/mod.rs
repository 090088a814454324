//! Prepared claims. A claim's checkpoint is written first and removed last, and all else is derived from it,
//! so any step can be repeated after a kill, a reboot or a change of driver.

mod cdi;
mod checkpoint;
mod library;
mod store;
mod toolkit;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aliquot_cluster::api;
use aliquot_cluster::service::Complaint;
use anyhow::{Context, Result, ensure};
use k8s_openapi::api::resource::v1::ResourceClaim;
use parking_lot::Mutex;

use self::checkpoint::Checkpoint;
pub use self::checkpoint::{Grant, cap};
use self::store::Store;
pub use self::store::ledger_dir;
use self::toolkit::Toolkit;
use crate::Agent;
use crate::readiness::Check;

const TOOLKIT_PERIOD: Duration = Duration::from_secs(2);
/// The kubelet has long stopped a deleted pod's containers by then.
const ORPHAN_PERIOD: Duration = Duration::from_secs(600);

pub struct Claims {
    pub agent: Arc<Agent>,
    store: Mutex<Store>,
    /// The version of the library that new claims get.
    library: String,
}

impl Claims {
    /// Returns once the claims that were prepared before are whole again, as far as they can be.
    pub async fn start(agent: Arc<Agent>) -> Result<Arc<Self>> {
        let library = library::install(&agent.options.state_dir)?;
        let store = Store::open(&agent.options)?;
        if let Some(in_use) = store.libraries() {
            library::remove_all_but(&agent.options.state_dir, &[in_use, vec![&library]].concat());
        }
        crate::driver::first_survey(agent.survey.clone()).await;
        let claims = Arc::new(Self { agent, store: Mutex::new(store), library });
        claims.follow_toolkit();
        tokio::spawn(claims.clone().maintain());
        Ok(claims)
    }

    pub async fn prepare(&self, namespace: &str, name: &str, uid: &str) -> Result<Vec<Grant>> {
        let known = self.store.lock().checkpoint(uid).cloned();
        let checkpoint = match known {
            Some(known) => known,
            None => {
                let claim = self.fetch(namespace, name, uid).await?.context("the claim is gone")?;
                Checkpoint::from_claim(&claim, &self.agent.survey(), &self.library)?
            }
        };
        // The pod's share may have been cut before it started.
        let pods = self.agent.pods.all();
        let shares = pods.iter().find(|pod| pod.uid == checkpoint.pod_uid).map(|pod| &pod.shares);
        self.store.lock().prepare(checkpoint, shares)
    }

    pub fn unprepare(&self, uid: &str) -> Result<()> {
        self.store.lock().unprepare(uid)
    }

    async fn fetch(&self, namespace: &str, name: &str, uid: &str) -> Result<Option<serde_json::Value>> {
        ensure!(!namespace.is_empty() && !name.is_empty(), "the claim has no name or no namespace");
        let claim = api::get(&api::of::<ResourceClaim>(&self.agent.client, Some(namespace)), name).await;
        Ok(claim.context("cannot read the claim")?.filter(|claim| claim["metadata"]["uid"] == uid))
    }

    /// Rewrites every spec if the driver's files have changed.
    fn follow_toolkit(&self) {
        let (options, survey) = (&self.agent.options, self.agent.survey());
        let toolkit = Toolkit::find(&[&options.cdi_dir, &options.static_cdi_dir], &survey);
        let outcome = self.store.lock().use_toolkit(toolkit);
        self.agent.readiness.set(Check::Toolkit, outcome).into_iter().for_each(|fault| log::warn!("{fault}"));
    }

    async fn maintain(self: Arc<Self>) {
        let mut pods = self.agent.pods.cache.clone();
        let mut toolkit_timer = tokio::time::interval(TOOLKIT_PERIOD);
        let (mut complaint, mut orphans, mut orphans_sought) =
            (Complaint::default(), BTreeSet::new(), Instant::now());
        loop {
            tokio::select! { () = pods.changed() => {}, _ = toolkit_timer.tick() => self.follow_toolkit() }
            let resize = |pod: &Arc<crate::pods::Pod>| self.store.lock().resize(&pod.uid, &pod.shares).err();
            let failures = Vec::from_iter(self.agent.pods.all().iter().filter_map(resize));
            complaint.about(failures.into_iter().next().map_or(Ok(()), Err));
            if orphans_sought.elapsed() > ORPHAN_PERIOD {
                (orphans, orphans_sought) = (self.remove_orphans(orphans).await, Instant::now());
            }
        }
    }

    /// For claims that a kubelet which lost its own state never unprepares. It returns those found gone for
    /// the first time.
    async fn remove_orphans(&self, suspects: BTreeSet<String>) -> BTreeSet<String> {
        let mut gone = BTreeSet::new();
        let prepared = self.store.lock().checkpoints().cloned().collect::<Vec<_>>();
        for Checkpoint { namespace, name, uid, .. } in prepared {
            let is_gone = self.fetch(&namespace, &name, &uid).await.is_ok_and(|claim| claim.is_none());
            if is_gone && !(suspects.contains(&uid) && self.unprepare(&uid).is_ok()) {
                gone.insert(uid);
            }
        }
        gone
    }
}
