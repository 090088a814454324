//! What the shim would find in a process: its policies, its variables and its ledger.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

use aliquot_share::locations::*;
use aliquot_share::variables::{self, Variables};

use crate::host::process::Process;

/// Paths are as the process names them.
pub struct Surroundings {
    pub process: Process,
    /// Whether it has the policy that a container is given.
    pub is_container: bool,
    environment: Vec<(OsString, OsString)>,
}

impl Surroundings {
    pub fn of(process: Process) -> io::Result<Self> {
        let is_container = process.reach(&container_policy()).try_exists().unwrap_or(true);
        Ok(Self { process, is_container, environment: process.environment()? })
    }

    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.environment
            .iter()
            .find(|(known, value)| known == name && !value.is_empty())
            .map(|(_, value)| &**value)
    }

    /// Outermost first.
    pub fn policies(&self) -> Vec<PathBuf> {
        let named = std::env::split_paths(self.variable(POLICY_VARIABLE).unwrap_or_default());
        let container = self.is_container.then(container_policy);
        container.into_iter().chain(named.filter(|path| !path.as_os_str().is_empty())).collect()
    }

    pub fn variables(&self) -> Result<Variables, variables::Error> {
        Variables::read(&self.environment)
    }

    pub fn ledger(&self) -> Option<PathBuf> {
        let container = self.is_container.then(|| Path::new(LEDGER_DIR).join(LEDGER_FILE));
        container.or(self.variable(LEDGER_VARIABLE).map(PathBuf::from))
    }

    /// Also for a tenant that only HAMi's variables make.
    pub fn any_ledger(&self) -> Option<PathBuf> {
        let hami = self
            .variables()
            .ok()
            .map(|it| it.hami)
            .filter(|it| it.is_a_share() && self.policies().is_empty());
        self.ledger().or(hami.map(|hami| hami.ledger()))
    }
}

fn container_policy() -> PathBuf {
    Path::new(POLICY_DIR).join(POLICY_FILE)
}
