//! The folder in which one user's libraries, policies, ledgers and simulated card live.
//!
//! It is not under the user's home folder: a child that becomes another user must still reach it.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use aliquot_share::ledger::Ledger;
use aliquot_share::locations::POLICY_FILE;
use aliquot_share::{Share, policy};
use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{StatVfsMountFlags as Flags, statvfs};

use crate::host::embedded;
use crate::host::files::{self, READABLE_BY_ALL};

const HOME_VARIABLE: &str = "ALIQUOT_HOME";
/// Anyone may create or open a file whose name they know, but only the owner can list the names.
const DROP_BOX: u32 = 0o1733;
const PRIVATE: u32 = 0o700;
/// Anyone may add a file, and only its owner can remove it.
const OPEN_TO_ALL: u32 = 0o1777;
const SHARED_BOARD: &str = "/dev/shm/aliquot-board";

pub struct Home(PathBuf);

impl Home {
    pub fn open() -> Result<Self> {
        if let Some(dir) = env::var_os(HOME_VARIABLE).filter(|dir| !dir.is_empty()) {
            return Self::at(std::path::absolute(dir)?)
                .with_context(|| format!("{HOME_VARIABLE} is not usable"));
        }
        let mut faults = Vec::new();
        for parent in [Path::new("/var/tmp"), Path::new("/tmp"), &env::temp_dir(), Path::new("/dev/shm")] {
            match parent.is_dir().then(|| Self::at(parent.join(format!("aliquot-{}", user())))) {
                Some(Ok(home)) => return Ok(home),
                Some(Err(fault)) => faults.push(format!("{fault:#}")),
                None => {}
            }
        }
        faults.dedup();
        bail!(
            "there is nowhere to put the library; set {HOME_VARIABLE} to a folder of yours ({})",
            faults.join("; ")
        )
    }

    fn at(dir: PathBuf) -> Result<Self> {
        let shown = dir.display();
        let has_separator = dir.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte));
        ensure!(
            !has_separator,
            "the loader cannot take a path with a space, a colon, a semicolon or a dollar: {shown}"
        );
        let home = Self::private(dir.clone())?;
        let is_unfit =
            statvfs(&dir).is_ok_and(|mount| mount.f_flag.intersects(Flags::NOEXEC | Flags::RDONLY));
        ensure!(!is_unfit, "{shown} is mounted noexec or read-only");
        Ok(home)
    }

    /// Whoever can write here can run code in every tenant.
    fn private(dir: PathBuf) -> Result<Self> {
        let shown = dir.display();
        files::make_dir(&dir, READABLE_BY_ALL)?;
        let (link, target) = (fs::symlink_metadata(&dir)?, fs::metadata(&dir)?);
        ensure!(link.uid() == user() && target.uid() == user(), "{shown} belongs to another user");
        ensure!(target.mode() & 0o002 == 0, "other users can write to {shown}");
        Ok(Self(dir))
    }

    /// The folder with this build's shim. Another build gets another folder.
    pub fn shim(&self) -> Result<PathBuf> {
        let dir = self.0.join("shim").join(embedded::ID);
        embedded::write_shim(&dir).map(|()| dir)
    }

    /// The folder with this build's simulated driver.
    pub fn simulated_driver(&self) -> Result<PathBuf> {
        let dir = self.0.join("simulated-driver").join(embedded::ID);
        embedded::write_simulated_driver(&dir).map(|()| dir)
    }

    pub fn simulated_machine(&self) -> Result<PathBuf> {
        // A machine keeps its settings, so the one that release 0.1 made would hide the present defaults.
        let dir = self.0.join("simulated-machine-2");
        files::make_dir(&dir, READABLE_BY_ALL).map(|()| dir)
    }

    /// The folder with the policy for `share`. Equal shares have one folder, so none need be cleared away.
    pub fn policy(&self, share: Share) -> Result<PathBuf> {
        let part = |part: Option<String>| part.map_or("all".into(), |text| text.replace('%', "pc"));
        let (memory, cores) =
            (part(share.memory.map(|it| it.to_string())), part(share.cores.map(|it| it.to_string())));
        let manner = format!("{}-{}", if share.burst { "floor" } else { "ceiling" }, share.priority);
        let dir = self.0.join("policies").join(format!("memory-{memory}-cores-{cores}-{manner}"));
        files::put(&dir, POLICY_FILE, policy::encode(share).as_bytes()).map(|()| dir)
    }

    /// The folder with the policy of the run called `name`, which gets `share`. It outlasts the run, since a
    /// child that was left behind may have yet to read it.
    pub fn named_policy(&self, name: &str, share: Share) -> Result<PathBuf> {
        let dir = self.0.join("named").join(name);
        files::put(&dir, POLICY_FILE, policy::encode(share).as_bytes()).map(|()| dir)
    }

    /// The folder with a record of each run. They name ledgers, so no other user may read them.
    pub fn runs(&self) -> Result<PathBuf> {
        let dir = self.0.join("runs");
        files::make_dir(&dir, PRIVATE).map(|()| dir)
    }

    /// The folder for the notices of all tenants: every user's if possible, or those of one simulated machine.
    pub fn board(&self, simulated_machine: Option<&Path>) -> Result<PathBuf> {
        let shared = simulated_machine.map_or(SHARED_BOARD.into(), |machine| machine.join("board"));
        let is_open_to_all = |dir: fs::Metadata| dir.is_dir() && dir.mode() & 0o7777 == OPEN_TO_ALL;
        if files::make_dir(&shared, OPEN_TO_ALL).is_ok()
            && fs::symlink_metadata(&shared).is_ok_and(is_open_to_all)
        {
            return Ok(shared);
        }
        let own = self.0.join("board");
        files::make_dir(&own, OPEN_TO_ALL).map(|()| own)
    }

    /// A name for a new tenant's ledger, which its first CUDA process will create. Those of `living` runs stay,
    /// with their counters, while they are between such processes.
    pub fn new_ledger(&self, living: &[&Path]) -> Result<PathBuf> {
        let in_memory = || Self::private(Path::new("/dev/shm").join(format!("aliquot-{}", user()))).ok();
        let home = if Ledger::is_sturdy_in(&self.0) { None } else { in_memory() };
        let dir = home.as_ref().unwrap_or(self).0.join("ledgers");
        files::make_dir(&dir, DROP_BOX)?;
        // `run` becomes its command and cannot tidy up after it, so each run tidies up after others.
        for entry in
            fs::read_dir(&dir)?.flatten().filter(|entry| !entry.file_name().as_bytes().starts_with(b"."))
        {
            if !living.contains(&&*entry.path().with_extension("")) {
                let _ = Ledger::remove_if_unused(&entry.path());
            }
        }
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).map_err(|error| anyhow::anyhow!("cannot name the ledger: {error}"))?;
        Ok(dir.join(format!("{:032x}", u128::from_be_bytes(secret))))
    }
}

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}
