//! The folder in which aliquot keeps one user's files: the unpacked libraries, policies, ledgers, the register of
//! runs and the default simulated machine. This module decides where each of them goes, and who may access it.
//!
//! The folder is not under the user's `$HOME`, because a child that becomes another user must still reach it.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use aliquot_share::ledger::Ledger;
use aliquot_share::locations::POLICY_FILE;
use aliquot_share::{Share, policy};
use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{StatVfsMountFlags as MountFlags, statvfs};

use super::embedded;
use super::files::{self, READABLE_BY_ALL};

const HOME_VARIABLE: &str = "ALIQUOT_HOME";
/// Anyone may create or open a file whose name they know, but only the folder's owner can list the names.
const DROP_BOX: u32 = 0o1733;
const OWNER_ONLY: u32 = 0o700;
/// Anyone may add a file, and only the file's owner can remove it.
const OPEN_TO_ALL: u32 = 0o1777;
/// All users' runs share this board, so that they can take turns on the real cards.
const SHARED_BOARD: &str = "/dev/shm/aliquot-board";

/// Holds the path of a folder that belongs to this user, and that other users cannot write to.
pub struct Home(PathBuf);

impl Home {
    /// Opens the folder that `ALIQUOT_HOME` names, or else the first usable default. It is created if need be.
    pub fn open() -> Result<Self> {
        if let Some(dir) = env::var_os(HOME_VARIABLE).filter(|dir| !dir.is_empty()) {
            return Self::for_libraries(&std::path::absolute(dir)?)
                .with_context(|| format!("{HOME_VARIABLE} is not usable"));
        }
        let parents = [Path::new("/var/tmp"), Path::new("/tmp"), &env::temp_dir(), Path::new("/dev/shm")];
        let mut failures = Vec::new();
        for parent in parents.into_iter().filter(|parent| parent.is_dir()) {
            match Self::for_libraries(&parent.join(default_name())) {
                Ok(home) => return Ok(home),
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        failures.dedup();
        bail!(
            "there is nowhere to put the library; set {HOME_VARIABLE} to a folder of yours ({})",
            failures.join("; ")
        )
    }

    /// Opens `dir`, and checks that libraries can be written there and preloaded from there.
    fn for_libraries(dir: &Path) -> Result<Self> {
        let shown = dir.display();
        let has_separator = dir.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte));
        ensure!(
            !has_separator,
            "the loader cannot take a path with a space, a colon, a semicolon or a dollar: {shown}"
        );
        let home = Self::owned(dir)?;
        let is_restricted =
            statvfs(dir).is_ok_and(|mount| mount.f_flag.intersects(MountFlags::NOEXEC | MountFlags::RDONLY));
        ensure!(!is_restricted, "{shown} is mounted noexec or read-only");
        Ok(home)
    }

    /// Opens `dir`, and checks that it is this user's. Whoever can write there can run code in every tenant.
    fn owned(dir: &Path) -> Result<Self> {
        let shown = dir.display();
        files::make_dir(dir, READABLE_BY_ALL)?;
        let link = fs::symlink_metadata(dir)?;
        let target = fs::metadata(dir)?;
        ensure!(link.uid() == user_id() && target.uid() == user_id(), "{shown} belongs to another user");
        ensure!(target.mode() & libc::S_IWOTH == 0, "other users can write to {shown}");
        Ok(Self(dir.to_owned()))
    }

    /// Unpacks this build's shim, and returns its folder. Each build has a folder of its own.
    pub fn shim_dir(&self) -> Result<PathBuf> {
        let dir = self.0.join("shim").join(embedded::ID);
        embedded::write_shim(&dir)?;
        Ok(dir)
    }

    /// Unpacks this build's simulated driver, and returns its folder.
    pub fn simulated_driver_dir(&self) -> Result<PathBuf> {
        let dir = self.0.join("simulated-driver").join(embedded::ID);
        embedded::write_simulated_driver(&dir)?;
        Ok(dir)
    }

    /// Returns the folder for the user's default simulated machine.
    pub fn simulated_machine_dir(&self) -> Result<PathBuf> {
        // A machine keeps the settings that it was created with, so the number rises when the defaults change.
        self.make_subdir("simulated-machine-2", READABLE_BY_ALL)
    }

    /// Returns the folder for the register of runs. Its records name ledgers, so no other user may read them.
    pub fn runs_dir(&self) -> Result<PathBuf> {
        self.make_subdir("runs", OWNER_ONLY)
    }

    /// Returns the board, which is the folder in which tenants publish their activity records. A simulated machine
    /// has its own. If the usual folder is not open to all users, the board is shared only by this user's runs.
    pub fn board_dir(&self, simulated_machine: Option<&Path>) -> Result<PathBuf> {
        let shared = simulated_machine.map_or(SHARED_BOARD.into(), |machine| machine.join("board"));
        let is_open_to_all = |dir: fs::Metadata| dir.is_dir() && dir.mode() & 0o7777 == OPEN_TO_ALL;
        if files::make_dir(&shared, OPEN_TO_ALL).is_ok()
            && fs::symlink_metadata(&shared).is_ok_and(is_open_to_all)
        {
            return Ok(shared);
        }
        self.make_subdir("board", OPEN_TO_ALL)
    }

    /// Writes the policy for `share`, and returns its folder. The folder is named after the share, so runs with
    /// equal shares use the same one and nothing needs to be cleaned up.
    pub fn write_policy(&self, share: Share) -> Result<PathBuf> {
        let memory = share.memory.map_or("all".into(), |memory| memory.to_string());
        let cores = share.cores.map_or("all".into(), |cores| cores.to_string());
        let qos = format!("{}-{}", if share.burst { "floor" } else { "ceiling" }, share.priority);
        let name = format!("memory-{memory}-cores-{cores}-{qos}").replace('%', "pc");
        write_policy_in(self.0.join("policies").join(name), share)
    }

    /// Writes or replaces the policy of the run called `name`, and returns its folder. The file stays after the run
    /// has ended, because a child that was left behind may not have read it yet.
    pub fn write_named_policy(&self, name: &str, share: Share) -> Result<PathBuf> {
        write_policy_in(self.0.join("named").join(name), share)
    }

    /// Returns an unguessable path for a new tenant's ledger, which the tenant's first CUDA process will create.
    ///
    /// It also removes the ledgers of runs that have ended, because `aliquot run` becomes its program and cannot
    /// clean up after itself. The `live` ledgers stay, even while no process has them open.
    pub fn new_ledger_path(&self, live: &[&Path]) -> Result<PathBuf> {
        let dir = self.ledgers_dir()?;
        for entry in fs::read_dir(&dir)?.flatten() {
            // A file whose name starts with a dot is still being created. A ledger's counters and missed time
            // have the ledger's name with an extension.
            let is_temporary = entry.file_name().as_bytes().starts_with(b".");
            if !is_temporary && !live.contains(&entry.path().with_extension("").as_path()) {
                let _ = Ledger::remove_if_unused(&entry.path());
            }
        }
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).context("cannot choose a name for the ledger")?;
        Ok(dir.join(format!("{:032x}", u128::from_be_bytes(secret))))
    }

    /// Returns the folder for ledgers. It is in `/dev/shm` if the home's file system is not safe for a ledger.
    fn ledgers_dir(&self) -> Result<PathBuf> {
        if !Ledger::locks_survive_close_in(&self.0)
            && let Ok(in_memory) = Self::owned(&Path::new("/dev/shm").join(default_name()))
        {
            return in_memory.make_subdir("ledgers", DROP_BOX);
        }
        self.make_subdir("ledgers", DROP_BOX)
    }

    fn make_subdir(&self, name: &str, mode: u32) -> Result<PathBuf> {
        let dir = self.0.join(name);
        files::make_dir(&dir, mode)?;
        Ok(dir)
    }
}

fn write_policy_in(dir: PathBuf, share: Share) -> Result<PathBuf> {
    files::write(&dir, POLICY_FILE, policy::encode(share).as_bytes())?;
    Ok(dir)
}

fn default_name() -> String {
    format!("aliquot-{}", user_id())
}

fn user_id() -> u32 {
    rustix::process::geteuid().as_raw()
}
