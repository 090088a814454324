//! The register of one user's runs, through which `top` and `set` find them.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use aliquot_share::ledger::Ledger;
use aliquot_share::locations::POLICY_FILE;
use aliquot_share::policy::Policy;
use aliquot_share::usage::{self, CardUsage};
use aliquot_share::{Bytes, Cores, Share, Uuid};
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::host::files;
use crate::host::home::Home;
use crate::host::process::Process;
use crate::host::process_env::Surroundings;

const LONGEST_NAME: usize = 63;

/// One `aliquot run`.
#[derive(Serialize, Deserialize)]
pub struct Run {
    pub name: String,
    /// Only a named run has a policy file to itself, which is the last of `policies`.
    pub is_named: bool,
    /// A run inside another has that one's ledger.
    pub is_nested: bool,
    pub pid: u32,
    pub birth: Option<String>,
    pub policies: Vec<PathBuf>,
    pub ledger: PathBuf,
    pub simulated_machine: Option<PathBuf>,
}

/// A run with what its files say at one moment.
pub struct Tenancy {
    pub run: Run,
    pub policies: Vec<Policy>,
    /// The cards on which it has held memory, or been refused some.
    pub cards: Vec<CardUsage>,
}

/// A name is a folder's name too, and a part of a list of paths.
pub fn name(text: &str) -> Result<String> {
    let is_plain = |c: char| c.is_alphanumeric() || "-_.".contains(c);
    let name = text.trim();
    ensure!(
        name.starts_with(char::is_alphanumeric) && name.chars().all(is_plain) && name.len() <= LONGEST_NAME,
        "a name starts with a letter or a digit, goes on with those, `-`, `_` or `.`, and has at most {LONGEST_NAME} bytes"
    );
    Ok(name.to_owned())
}

/// Gives this process a policy and a ledger, and puts it in the register.
pub fn enrol(
    home: &Home,
    name: Option<String>,
    program: &OsStr,
    share: Share,
    machine: Option<&Path>,
) -> Result<Run> {
    let (register, this) = (Register::of(home)?, Process::this());
    let _alone = name.is_some().then(|| register.lock()).transpose()?;
    let living = register.living();
    if let Some(twin) = living.iter().find(|run| run.is_named && Some(&run.name) == name.as_ref()) {
        bail!("a run called {} is still going; it began as PID {}", twin.name, twin.pid);
    }
    let policy = name.as_ref().map_or_else(|| home.policy(share), |name| home.named_policy(name, share))?;

    // Inside another tenant, its policies and its ledger stay, so the share can only shrink.
    let around = Surroundings::of(this)?;
    let machine = machine.or(around.variable(aliquot_simulator::DIR_VARIABLE).map(Path::new));
    let program = Path::new(program).file_name().unwrap_or(program).to_string_lossy();
    let run = Run {
        is_named: name.is_some(),
        name: name.unwrap_or_else(|| format!("{program}-{}", this.0)),
        is_nested: around.ledger().is_some(),
        pid: this.0,
        birth: this.birth(),
        policies: [around.policies(), vec![policy.join(POLICY_FILE)]].concat(),
        ledger: around
            .ledger()
            .map_or_else(|| home.new_ledger(&Vec::from_iter(living.iter().map(|run| &*run.ledger))), Ok)?,
        simulated_machine: machine.and_then(|dir| dir.canonicalize().ok()),
    };
    match register.add(&run) {
        Err(error) if run.is_named => return Err(error),
        Err(error) => eprintln!("aliquot: `aliquot top` will not show this run: {error:#}"),
        Ok(()) => {}
    }
    Ok(run)
}

pub struct Register(PathBuf);

impl Register {
    pub fn of(home: &Home) -> Result<Self> {
        home.runs().map(Self)
    }

    /// Until the answer is dropped, nobody else takes a name or changes a share.
    pub fn lock(&self) -> Result<File> {
        let lock = || File::open(&self.0).and_then(|dir| dir.lock().map(|()| dir));
        lock().with_context(|| format!("cannot lock {}", self.0.display()))
    }

    pub fn add(&self, run: &Run) -> Result<()> {
        files::put(&self.0, format!("{:016x}.json", fastrand::u64(..)), &serde_json::to_vec(run)?)
    }

    /// By name. It clears away those that have ended.
    pub fn living(&self) -> Vec<Run> {
        let living = |path: PathBuf| {
            let run: Run = serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
            if !run.is_alive() {
                let _ = fs::remove_file(path);
                return None;
            }
            Some(run)
        };
        let paths = fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut runs =
            Vec::from_iter(paths.filter(|path| path.extension() == Some("json".as_ref())).filter_map(living));
        runs.sort_by(|one, other| one.name.cmp(&other.name));
        runs
    }

    /// The living runs on the real cards, or on those of one simulated machine.
    pub fn tenancies(&self, simulated_machine: Option<&Path>) -> Vec<Tenancy> {
        let runs =
            self.living().into_iter().filter(|run| run.simulated_machine.as_deref() == simulated_machine);
        runs.map(Tenancy::of).collect()
    }
}

impl Run {
    /// The process that it started, unless that has ended.
    pub fn root(&self) -> Option<Process> {
        Some(Process(self.pid)).filter(|root| root.birth().is_some_and(|birth| Some(birth) == self.birth))
    }

    /// Its children may go on without it.
    fn is_alive(&self) -> bool {
        self.root().is_some() || !self.is_nested && Ledger::is_in_use(&self.ledger)
    }
}

impl Tenancy {
    pub fn of(run: Run) -> Self {
        let policies = run.policies.iter().filter_map(|path| Policy::read(path).ok()).collect();
        let mut cards = usage::read(&run.ledger).unwrap_or_default().cards;
        cards.retain(|card| card.peak > Bytes(0) || card.refused > 0);
        Self { run, policies, cards }
    }

    pub fn usage_of(&self, card: Uuid) -> Option<&CardUsage> {
        self.cards.iter().find(|usage| usage.uuid == card)
    }

    /// A run that has yet to use a card has no place, unless there is only one.
    pub fn is_on(&self, card: Uuid, cards_in_machine: usize) -> bool {
        cards_in_machine == 1 || self.usage_of(card).is_some()
    }

    pub fn cap(&self, card: Uuid, total: Bytes) -> Option<Bytes> {
        self.policies.iter().filter_map(|policy| policy.cap(card, total)).min()
    }

    pub fn cores(&self) -> Option<Cores> {
        self.policies.iter().filter_map(|policy| policy.share.cores).min()
    }
}
