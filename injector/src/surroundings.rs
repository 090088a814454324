//! What the shim would find in a process: its policies, its variables and its ledger.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

use aliquot_share::locations::*;

use crate::process::Process;

/// How the names of the variables that make a share start. The last three are HAMi's.
const SHARE_VARIABLES: [&str; 5] = [
    MEMORY_VARIABLE,
    CORES_VARIABLE,
    "CUDA_DEVICE_MEMORY_LIMIT",
    "CUDA_DEVICE_SM_LIMIT",
    "CUDA_TASK_PRIORITY",
];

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

    /// The names and values of the variables that ask for a share.
    pub fn share_variables(&self) -> Vec<(String, String)> {
        let text = |text: &OsString| text.to_string_lossy().into_owned();
        let all = self.environment.iter().map(|(name, value)| (text(name), text(value)));
        all.filter(|(name, value)| !value.is_empty() && SHARE_VARIABLES.iter().any(|it| name.starts_with(it)))
            .collect()
    }

    pub fn ledger(&self) -> Option<PathBuf> {
        let container = self.is_container.then(|| Path::new(LEDGER_DIR).join(LEDGER_FILE));
        container.or(self.variable(LEDGER_VARIABLE).map(PathBuf::from))
    }
}

fn container_policy() -> PathBuf {
    Path::new(POLICY_DIR).join(POLICY_FILE)
}
