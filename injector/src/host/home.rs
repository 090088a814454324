//! The folders in which aliquot keeps one user's files: the unpacked libraries, policies, ledgers, the register of
//! runs and the default simulated machine. This module decides where each of them goes, and who may access it.
//!
//! A user has two such homes, unless `ALIQUOT_HOME` names one for both purposes:
//!
//! - Runs use one in a temporary folder, because a child that becomes another user must still reach it.
//! - Containers use a lasting one, because Docker mounts the same paths each time that it starts a container.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use aliquot_share::ledger::Ledger;
use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{StatVfsMountFlags as MountFlags, statvfs};

use super::embedded;
use super::files::{self, READABLE_BY_ALL};
use super::user::User;

const HOME_VARIABLE: &str = "ALIQUOT_HOME";
/// Every user's default home is in one of these, where other users can find it.
pub const PUBLIC_PARENTS: [&str; 3] = ["/var/tmp", "/tmp", "/dev/shm"];
const ROOTS_LASTING_HOME: &str = "/var/lib/aliquot-root";
/// Anyone may create or open a file whose name they know, but only the folder's owner can list the names.
const DROP_BOX: u32 = 0o1733;
const OWNER_ONLY: u32 = 0o700;
/// Anyone may add a file, and only the file's owner can remove it.
pub const OPEN_TO_ALL: u32 = 0o1777;

/// Holds the path of a folder that belongs to one user, and that other users cannot write to.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Home {
    pub owner: User,
    pub dir: PathBuf,
}

impl Home {
    /// Opens this user's home for runs. It is created if need be.
    pub fn open() -> Result<Self> {
        if let Some(dir) = named_dir() {
            return Self::for_libraries(&dir).with_context(|| format!("{HOME_VARIABLE} is not usable"));
        }
        let [var_tmp, tmp, memory] = PUBLIC_PARENTS.map(PathBuf::from);
        let mut failures = Vec::new();
        for parent in [var_tmp, tmp, env::temp_dir(), memory].into_iter().filter(|parent| parent.is_dir()) {
            match Self::for_libraries(&default_dir(&parent, User::current())) {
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

    /// Opens this user's lasting home. It is created if need be.
    pub fn open_lasting() -> Result<Self> {
        Self::for_libraries(&lasting_dir().context("you have no home folder")?)
    }

    /// Returns this user's lasting home if it is usable and on a local disk, and otherwise this home. What must never
    /// go missing belongs there: the loader would start a program without a library that a cleaner has removed.
    pub fn or_lasting(&self) -> Self {
        Self::open_lasting()
            .ok()
            .filter(|it| Ledger::locks_survive_close_in(&it.dir))
            .unwrap_or_else(|| self.clone())
    }

    /// Returns this user's lasting home, if it has been created.
    pub fn existing_lasting() -> Option<Self> {
        Self::existing(User::current(), &lasting_dir()?).ok()
    }

    /// Returns the home in `dir`, after checking that it is `owner`'s. Whoever can write there can run code in every
    /// tenant that uses it.
    pub fn existing(owner: User, dir: &Path) -> Result<Self> {
        let shown = dir.display();
        let link = fs::symlink_metadata(dir)?;
        let target = fs::metadata(dir)?;
        ensure!(link.uid() == owner.0 && target.uid() == owner.0, "{shown} belongs to another user");
        ensure!(target.mode() & libc::S_IWOTH == 0, "other users can write to {shown}");
        Ok(Self { owner, dir: dir.to_owned() })
    }

    /// Returns `owner`'s default home in `parent`, which is created if need be.
    pub fn default_in(parent: &Path, owner: User) -> Result<Self> {
        Self::create(owner, &default_dir(parent, owner))
    }

    /// Returns the default homes of all users.
    pub fn all_defaults() -> Vec<Self> {
        PUBLIC_PARENTS.iter().flat_map(|parent| defaults_in(parent.as_ref())).collect()
    }

    fn create(owner: User, dir: &Path) -> Result<Self> {
        files::make_dir(dir, READABLE_BY_ALL)?;
        Self::existing(owner, dir)
    }

    /// Opens `dir`, and checks that libraries can be written there and preloaded from there.
    fn for_libraries(dir: &Path) -> Result<Self> {
        let shown = dir.display();
        let has_separator = dir.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte));
        ensure!(
            !has_separator,
            "the loader cannot take a path with a space, a colon, a semicolon or a dollar: {shown}"
        );
        let home = Self::create(User::current(), dir)?;
        let is_restricted =
            statvfs(dir).is_ok_and(|mount| mount.f_flag.intersects(MountFlags::NOEXEC | MountFlags::RDONLY));
        ensure!(!is_restricted, "{shown} is mounted noexec or read-only");
        Ok(home)
    }

    /// Unpacks this build's shim, and returns its folder. Each build has a folder of its own.
    pub fn shim_dir(&self) -> Result<PathBuf> {
        let dir = self.dir.join("shim").join(embedded::ID);
        embedded::write_shim(&dir)?;
        Ok(dir)
    }

    /// Unpacks this build's simulated driver, and returns its folder.
    pub fn simulated_driver_dir(&self) -> Result<PathBuf> {
        let dir = self.dir.join("simulated-driver").join(embedded::ID);
        embedded::write_simulated_driver(&dir)?;
        Ok(dir)
    }

    /// Returns the folder for the user's default simulated machine.
    pub fn simulated_machine_dir(&self) -> Result<PathBuf> {
        // A machine keeps the settings that it was created with, so the number rises when the defaults change.
        self.make_subdir("simulated-machine-2", READABLE_BY_ALL)
    }

    /// Returns the folder for the records of runs. They name ledgers, so no other user may read them.
    pub fn runs_dir(&self) -> Result<PathBuf> {
        self.make_subdir("runs", OWNER_ONLY)
    }

    /// Returns the folder that has a folder for the policy of each run.
    pub fn policies_dir(&self) -> PathBuf {
        self.dir.join("shares")
    }

    /// Returns the folder that has a folder for each container. Those hold ledgers, so no other user may enter it.
    pub fn containers_dir(&self) -> Result<PathBuf> {
        self.make_subdir("containers", OWNER_ONLY)
    }

    /// Returns a board that only this user's tenants use.
    pub fn private_board_dir(&self) -> Result<PathBuf> {
        self.make_subdir("board", OPEN_TO_ALL)
    }

    /// Returns the folder for runs' ledgers. It is in `/dev/shm` if the home's file system is not safe for a ledger.
    pub fn ledgers_dir(&self) -> Result<PathBuf> {
        let is_safe = Ledger::locks_survive_close_in(&self.dir);
        let in_memory = (!is_safe).then(|| Self::default_in("/dev/shm".as_ref(), self.owner).ok()).flatten();
        let dir = in_memory.as_ref().unwrap_or(self).make_subdir("ledgers", DROP_BOX)?;
        // A cleaner would remove the folder while it is empty, and a living run could then not start CUDA.
        files::write(&dir, ".keep", b"")?;
        Ok(dir)
    }

    fn make_subdir(&self, name: &str, mode: u32) -> Result<PathBuf> {
        let dir = self.dir.join(name);
        files::make_dir(&dir, mode)?;
        Ok(dir)
    }
}

fn named_dir() -> Option<PathBuf> {
    std::path::absolute(env::var_os(HOME_VARIABLE)?).ok()
}

fn lasting_dir() -> Option<PathBuf> {
    // Under `sudo`, the variables may still name the caller's folders.
    let roots = || User::current().is_root().then(|| ROOTS_LASTING_HOME.into());
    let state = || env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    let users = || Some(state().or_else(|| Some(env::home_dir()?.join(".local/state")))?.join("aliquot"));
    named_dir().or_else(roots).or_else(users)
}

/// Returns the path of `owner`'s default home in `parent`. If another user has taken the usual name, it has a suffix.
fn default_dir(parent: &Path, owner: User) -> PathBuf {
    let usual = parent.join(format!("aliquot-{}", owner.0));
    if !usual.symlink_metadata().is_ok_and(|file| file.uid() != owner.0) {
        return usual;
    }
    let earlier = defaults_in(parent).filter(|home| home.owner == owner).map(|home| home.dir).min();
    earlier.unwrap_or_else(|| usual.with_extension(format!("{:016x}", fastrand::u64(..))))
}

fn defaults_in(parent: &Path) -> impl Iterator<Item = Home> + use<> {
    let home = |dir: PathBuf| {
        let owner = dir.file_stem()?.to_str()?.strip_prefix("aliquot-")?.parse().ok()?;
        Home::existing(User(owner), &dir).ok()
    };
    fs::read_dir(parent).into_iter().flatten().flatten().filter_map(move |entry| home(entry.path()))
}
