//! The files of prepared claims.
//!
//! ```text
//! STATE/claims/UID/checkpoint.json
//! STATE/claims/UID/CONTAINER/policy.json
//! RUN/ledgers/UID/CONTAINER/
//! CDI/aliquot.dev-UID.json
//! ```

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use aliquot_share::Share;
use aliquot_share::locations::POLICY_FILE;
use anyhow::{Context, Result, anyhow, ensure};

use super::checkpoint::{Checkpoint, Grant, is_plain};
use super::toolkit::Toolkit;
use super::{cdi, library};
use crate::files::{self, OPEN_TO_ALL, PRIVATE, READABLE_BY_ALL};
use crate::options::Options;

const CHECKPOINT_FILE: &str = "checkpoint.json";

type Shares = BTreeMap<String, Share>;

pub struct Store {
    state_dir: PathBuf,
    run_dir: PathBuf,
    cdi_dir: PathBuf,
    board: Option<PathBuf>,
    /// Or why there is none.
    toolkit: Result<Toolkit, String>,
    /// By UID, each with the shares that its policies are known to have.
    prepared: BTreeMap<String, (Checkpoint, Option<Shares>)>,
    /// Whether some checkpoint could not be read, so that it is not known which libraries are in use.
    has_strangers: bool,
}

pub fn ledger_dir(run_dir: &Path, claim_uid: &str, container: &str) -> PathBuf {
    run_dir.join("ledgers").join(claim_uid).join(container)
}

impl Store {
    pub fn open(options: &Options) -> Result<Self> {
        let mut store = Self {
            state_dir: options.state_dir.clone(),
            run_dir: options.run_dir.clone(),
            cdi_dir: options.cdi_dir.clone(),
            board: (!options.no_board).then(|| options.run_dir.join("board")),
            toolkit: Err(String::new()),
            prepared: BTreeMap::new(),
            has_strangers: false,
        };
        // Containers reach their own folders through mounts, and the host's users not at all.
        files::make_dir(&store.state_dir.join("claims"), PRIVATE)?;
        files::make_dir(&store.run_dir.join("ledgers"), PRIVATE)?;
        store.board.iter().try_for_each(|board| files::make_dir(board, OPEN_TO_ALL))?;
        for uid in files::names_in(&store.state_dir.join("claims")).into_iter().filter(|uid| is_plain(uid)) {
            let path = store.claim_dir(&uid).join(CHECKPOINT_FILE);
            if !path.exists() {
                store.unprepare(&uid)?;
                continue;
            }
            match fs::read(&path).map_err(Into::into).and_then(|text| Checkpoint::decode(&text)) {
                Ok(checkpoint) => _ = store.prepared.insert(uid, (checkpoint, None)),
                Err(error) => {
                    log::warn!("leaving {} as it is: {error:#}", path.display());
                    store.has_strangers = true;
                }
            }
        }
        Ok(store)
    }

    pub fn checkpoint(&self, uid: &str) -> Option<&Checkpoint> {
        self.prepared.get(uid).map(|(checkpoint, _)| checkpoint)
    }

    pub fn checkpoints(&self) -> impl Iterator<Item = &Checkpoint> {
        self.prepared.values().map(|(checkpoint, _)| checkpoint)
    }

    /// The versions of the library that containers may have mounted, if that is known.
    pub fn libraries(&self) -> Option<Vec<&str>> {
        (!self.has_strangers).then(|| self.checkpoints().map(|it| it.library.as_str()).collect())
    }

    pub fn prepare(&mut self, checkpoint: Checkpoint, shares: Option<&Shares>) -> Result<Vec<Grant>> {
        let (uid, pod_uid) = (checkpoint.uid.clone(), checkpoint.pod_uid.clone());
        if !self.prepared.contains_key(&uid) {
            files::make_dir(&self.claim_dir(&uid), READABLE_BY_ALL)?;
            files::put(&self.claim_dir(&uid).join(CHECKPOINT_FILE), &serde_json::to_vec(&checkpoint)?)?;
            log::info!("preparing claim {}/{}", checkpoint.namespace, checkpoint.name);
            self.prepared.insert(uid.clone(), (checkpoint, None));
        }
        shares.map_or(Ok(()), |shares| self.resize(&pod_uid, shares))?;
        let (checkpoint, _) = &self.prepared[&uid];
        self.make_whole(checkpoint).map(|()| checkpoint.grants.clone())
    }

    pub fn unprepare(&mut self, uid: &str) -> Result<()> {
        ensure!(is_plain(uid), "{uid:.70?} is not a claim's UID");
        let spec = self.spec_path(uid);
        for path in [spec.with_extension("draft"), spec, ledger_dir(&self.run_dir, uid, "")] {
            files::remove(&path)?;
        }
        files::remove(&self.claim_dir(uid))?;
        if let Some((checkpoint, _)) = self.prepared.remove(uid) {
            log::info!("unprepared claim {}/{}", checkpoint.namespace, checkpoint.name);
        }
        Ok(())
    }

    /// Gives a pod's tenants their present shares.
    pub fn resize(&mut self, pod_uid: &str, shares: &Shares) -> Result<()> {
        let is_behind = |(checkpoint, written): &&(Checkpoint, Option<Shares>)| {
            checkpoint.pod_uid == pod_uid && written.as_ref() != Some(shares)
        };
        let Some((checkpoint, _)) = self.prepared.values().find(is_behind) else { return Ok(()) };
        for tenant in &checkpoint.booking.tenants {
            self.write_policy(
                checkpoint,
                tenant,
                shares.get(&tenant.container).copied().unwrap_or(tenant.share),
            )?;
        }
        self.prepared
            .entry(checkpoint.uid.clone())
            .and_modify(|(_, written)| *written = Some(shares.clone()));
        Ok(())
    }

    /// Takes the driver's present files, and makes every claim whole with them. While there are none, the
    /// specs stay as they are.
    pub fn use_toolkit(&mut self, toolkit: Result<Toolkit>) -> Result<()> {
        let toolkit = toolkit.map_err(|error| format!("{error:#}"));
        let has_changed = std::mem::replace(&mut self.toolkit, toolkit) != self.toolkit;
        self.toolkit.as_ref().map_err(|cause| anyhow!(cause.clone()))?;
        for checkpoint in self.checkpoints().filter(|it| has_changed || !self.spec_path(&it.uid).exists()) {
            // One pod's card may be gone, and the others must not suffer for it.
            if let (Err(error), true) = (self.make_whole(checkpoint), has_changed) {
                log::warn!("cannot restore claim {}/{}: {error:#}", checkpoint.namespace, checkpoint.name);
            }
        }
        Ok(())
    }

    /// The spec comes last, so that the runtime never finds one whose folders are missing.
    fn make_whole(&self, checkpoint: &Checkpoint) -> Result<()> {
        let toolkit = self.toolkit.as_ref().map_err(|cause| anyhow!(cause.clone()))?;
        let mut devices = Vec::new();
        for tenant in &checkpoint.booking.tenants {
            let folders = cdi::Folders {
                library: library::dir(&self.state_dir, &checkpoint.library),
                policy: self.claim_dir(&checkpoint.uid).join(&tenant.container),
                ledger: ledger_dir(&self.run_dir, &checkpoint.uid, &tenant.container),
                board: self.board.clone(),
            };
            if !folders.policy.join(POLICY_FILE).exists() {
                self.write_policy(checkpoint, tenant, tenant.share)?;
            }
            if !folders.ledger.exists() || !self.spec_path(&checkpoint.uid).exists() {
                files::make_dir(&folders.ledger, OPEN_TO_ALL)?;
            }
            let edits = toolkit.edits_for(checkpoint.cards_of(tenant).map(|slot| slot.uuid))?;
            devices.push(cdi::device(&checkpoint.uid, &tenant.container, edits, &folders));
        }
        fs::create_dir_all(&self.cdi_dir)
            .with_context(|| format!("cannot create {}", self.cdi_dir.display()))?;
        files::put(&self.spec_path(&checkpoint.uid), cdi::spec(&toolkit.version, devices).as_bytes())
    }

    fn write_policy(
        &self,
        checkpoint: &Checkpoint,
        tenant: &aliquot_cluster::Tenant,
        share: Share,
    ) -> Result<()> {
        let dir = self.claim_dir(&checkpoint.uid).join(&tenant.container);
        files::make_dir(&dir, READABLE_BY_ALL)?;
        files::put(&dir.join(POLICY_FILE), checkpoint.policy(tenant, share).encode().as_bytes())
    }

    fn claim_dir(&self, uid: &str) -> PathBuf {
        self.state_dir.join("claims").join(uid)
    }

    fn spec_path(&self, uid: &str) -> PathBuf {
        self.cdi_dir.join(format!("{}{uid}.json", cdi::FILE_PREFIX))
    }
}

#[cfg(test)]
#[path = "store_tests.rs"]
mod tests;
