//! The register of one user's runs. `aliquot run` adds to it, and `top`, `set` and `doctor` find the runs in it.
//!
//! The register is a folder with one JSON file for each run. A run becomes its program and cannot remove its own
//! file, so whoever reads the register removes the files of the runs that have ended.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use aliquot_share::Share;
use aliquot_share::effective::ProcessEnv;
use aliquot_share::ledger::Ledger;
use aliquot_share::locations::POLICY_FILE;
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::files;
use super::home::Home;
use super::process::Process;

const MAX_NAME_BYTES: usize = 63;

/// Records one use of `aliquot run`. Its fields are the format of the register's files.
#[derive(Serialize, Deserialize)]
pub struct Run {
    /// The value of `--name`, or else the program's name and its PID.
    pub name: String,
    /// Whether the run was given `--name`. Only such a run has a policy file of its own, which `set` can change.
    pub is_named: bool,
    /// Whether the run was started inside another tenant, whose ledger it then uses.
    pub is_nested: bool,
    pub pid: u32,
    /// The [`Process::start_id`] of the run's first process.
    #[serde(rename = "birth")]
    pub start_id: Option<String>,
    /// The policies of the tenants around the run, outermost first, and then its own.
    pub policies: Vec<PathBuf>,
    pub ledger: PathBuf,
    /// The folder of the simulated machine that the run uses, or `None` if it uses the real cards.
    pub simulated_machine: Option<PathBuf>,
}

impl Run {
    /// Returns the process that the run started, unless that process has ended.
    pub fn root(&self) -> Option<Process> {
        let root = Process(self.pid);
        (self.start_id.is_some() && root.start_id() == self.start_id).then_some(root)
    }

    /// Returns whether `process` is the run's first process or one of its descendants.
    pub fn contains(&self, process: Process) -> bool {
        self.root().is_some_and(|root| process.descends_from(root))
    }

    /// Returns the policy file that holds the share of this run's own flags.
    pub fn own_policy(&self) -> Result<&Path> {
        self.policies.last().map(PathBuf::as_path).context("the run has no policy")
    }

    /// Returns whether the run is still going. Its children may outlive its first process, and keep the ledger open.
    fn is_alive(&self) -> bool {
        self.root().is_some() || (!self.is_nested && Ledger::is_in_use(&self.ledger))
    }
}

/// Parses the value of `--name`. Few characters are allowed, because the name becomes a folder's name, and that
/// folder goes into a colon-separated list.
pub fn parse_name(text: &str) -> Result<String> {
    let is_allowed = |c: char| c.is_alphanumeric() || "-_.".contains(c);
    let name = text.trim();
    ensure!(
        name.starts_with(char::is_alphanumeric)
            && name.chars().all(is_allowed)
            && name.len() <= MAX_NAME_BYTES,
        "a name starts with a letter or a digit, has only letters, digits, `-`, `_` and `.`, and is at most {MAX_NAME_BYTES} bytes long"
    );
    Ok(name.to_owned())
}

/// Writes a policy and chooses a ledger for this process, which is about to become `program`, and adds it to the
/// register.
pub fn register_this_process(
    home: &Home,
    name: Option<String>,
    program: &Path,
    share: Share,
    simulated_machine: Option<&Path>,
) -> Result<Run> {
    let register = Register::open(home)?;
    // The lock keeps two runs from taking the same name at once.
    let _lock = name.is_some().then(|| register.lock()).transpose()?;
    let live = register.live_runs();
    if let Some(other) = live.iter().find(|run| run.is_named && Some(&run.name) == name.as_ref()) {
        bail!("a run called {} is still going; it began as PID {}", other.name, other.pid);
    }
    let policy_dir = match &name {
        Some(name) => home.write_named_policy(name, share)?,
        None => home.write_policy(share)?,
    };

    // A run inside another tenant keeps that tenant's policies and ledger, so it can only tighten the share.
    let env = ProcessEnv::current();
    let mut policies = env.policy_paths();
    policies.push(policy_dir.join(POLICY_FILE));
    let outer_ledger = env.assigned_ledger();
    let is_nested = outer_ledger.is_some();
    let ledger = match outer_ledger {
        Some(ledger) => ledger,
        None => home.new_ledger_path(&live.iter().map(|run| &*run.ledger).collect::<Vec<_>>())?,
    };

    let process = Process::current();
    let program = program.file_name().unwrap_or(program.as_os_str()).to_string_lossy();
    let machine = simulated_machine.or(env.variable(aliquot_simulator::DIR_VARIABLE).map(Path::new));
    let run = Run {
        is_named: name.is_some(),
        name: name.unwrap_or_else(|| format!("{program}-{}", process.0)),
        is_nested,
        pid: process.0,
        start_id: process.start_id(),
        policies,
        ledger,
        simulated_machine: machine.and_then(|dir| dir.canonicalize().ok()),
    };
    // The share holds without the register. Only a name is useless without it.
    match register.add(&run) {
        Err(error) if run.is_named => return Err(error),
        Err(error) => eprintln!("aliquot: `aliquot top` will not show this run: {error:#}"),
        Ok(()) => {}
    }
    Ok(run)
}

/// Holds the folder of one user's register.
pub struct Register(PathBuf);

impl Register {
    /// Opens the register in `home`, and creates it if need be.
    pub fn open(home: &Home) -> Result<Self> {
        home.runs_dir().map(Self)
    }

    /// Locks the register until the returned file is dropped. Taking a name and changing a share need the lock.
    pub fn lock(&self) -> Result<File> {
        let lock = || File::open(&self.0).and_then(|dir| dir.lock().map(|()| dir));
        lock().with_context(|| format!("cannot lock {}", self.0.display()))
    }

    /// Returns the runs that are still going, sorted by name, and removes the files of those that have ended.
    pub fn live_runs(&self) -> Vec<Run> {
        let paths = fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut runs = Vec::new();
        for path in paths.filter(|path| path.extension() == Some("json".as_ref())) {
            match fs::read(&path).ok().and_then(|text| serde_json::from_slice::<Run>(&text).ok()) {
                Some(run) if run.is_alive() => runs.push(run),
                Some(_) => _ = fs::remove_file(path),
                // The file may be in the format of another version of aliquot, so it stays.
                None => {}
            }
        }
        runs.sort_by(|one, other| one.name.cmp(&other.name));
        runs
    }

    fn add(&self, run: &Run) -> Result<()> {
        files::write(&self.0, format!("{:016x}.json", fastrand::u64(..)), &serde_json::to_vec(run)?)
    }
}
