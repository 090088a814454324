//! Where a status comes from: a node's agent, the user's own runs, or the tenant that this process is in.

use std::fs::OpenOptions;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use aliquot_share::locations::*;
use aliquot_share::policy::Policy;
use aliquot_share::status::{CardStatus, Status, TenantStatus, VERSION};
use aliquot_share::usage::{self, CardUsage};
use aliquot_share::{Bytes, Cores, Uuid};
use anyhow::{Context, Result, anyhow, ensure};

use crate::commands::simulator;
use crate::host::cards::{Card, Cards};
use crate::host::home::Home;
use crate::host::process::{self, Process};
use crate::host::process_env::Surroundings;
use crate::host::runs::{Register, Tenancy};

/// An agent that has been silent for longer has stopped.
pub const STALE_AFTER_MS: u64 = 10_000;
const LARGEST_FILE: u64 = 16 << 20;

pub enum Source {
    File(PathBuf),
    Runs { cards: Cards, register: Register, simulated_machine: Option<PathBuf> },
    Inside { cards: Cards, around: Surroundings },
}

pub fn unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

impl Source {
    /// The one that suits where this process is.
    pub fn choose() -> Result<Self> {
        let around = Surroundings::of(Process::this())?;
        if around.any_ledger().is_some() || !around.policies().is_empty() {
            return Ok(Self::Inside { cards: Cards::open(None)?, around });
        }
        let node = read_file(NODE_STATUS.as_ref());
        if node.as_ref().is_ok_and(|status| unix_ms().abs_diff(status.unix_ms) < STALE_AFTER_MS) {
            return Ok(Self::File(NODE_STATUS.into()));
        }
        if around.variable(aliquot_simulator::DIR_VARIABLE).is_some() {
            return Self::simulated(None);
        }
        let register = Register::of(&Home::open()?)?;
        match Cards::open(None) {
            Ok(cards) => Ok(Self::Runs { cards, register, simulated_machine: None }),
            Err(error) => match (register.living().into_iter().find_map(|run| run.simulated_machine), node) {
                (Some(machine), _) => Self::simulated(Some(machine)),
                (None, Ok(_)) => {
                    Err(anyhow!("{error}, and the node's agent has stopped writing {NODE_STATUS}"))
                }
                (None, Err(unread)) if Path::new(NODE_STATUS).exists() => {
                    Err(anyhow!("{error}, and {unread:#}"))
                }
                (None, Err(_)) => Err(anyhow!("{error}; `aliquot top --simulate` needs none")),
            },
        }
    }

    pub fn simulated(dir: Option<PathBuf>) -> Result<Self> {
        let home = Home::open()?;
        let machine = simulator::chosen_machine(&home, dir)?.canonicalize()?;
        Ok(Self::Runs {
            cards: Cards::open(Some(&machine))?,
            register: Register::of(&home)?,
            simulated_machine: Some(machine),
        })
    }

    pub fn title(&self) -> String {
        match self {
            Self::File(path) if path == Path::new(NODE_STATUS) => "this node".into(),
            Self::File(path) => path.display().to_string(),
            Self::Runs { .. } => "your runs".into(),
            Self::Inside { .. } => "inside a tenant".into(),
        }
    }

    pub fn read(&self) -> Result<Status> {
        let (cards, tenants) = match self {
            Self::File(path) => return read_file(path),
            Self::Runs { cards, register, simulated_machine } => {
                of_runs(cards.read()?, &register.tenancies(simulated_machine.as_deref()))
            }
            Self::Inside { cards, around } => from_inside(cards.read()?, around)?,
        };
        Ok(Status { version: VERSION, unix_ms: unix_ms(), cards, tenants })
    }
}

fn read_file(path: &Path) -> Result<Status> {
    let read = || {
        let mut text = Vec::new();
        let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        file.take(LARGEST_FILE).read_to_end(&mut text)?;
        let value: serde_json::Value = serde_json::from_slice(&text).context("it is not JSON")?;
        let version = value["version"].as_u64().context("it has no version")?;
        ensure!(
            version == u64::from(VERSION),
            "it has version {version}, and this aliquot reads version {VERSION}"
        );
        Ok(serde_json::from_value(value)?)
    };
    read().with_context(|| format!("cannot read the status in {}", path.display()))
}

fn tenant(
    name: &str,
    card: Uuid,
    limits: (Option<Bytes>, Option<Cores>),
    usage: Option<&CardUsage>,
) -> TenantStatus {
    TenantStatus {
        name: name.to_owned(),
        card,
        memory_limit: limits.0,
        memory_used: usage.map_or(Bytes(0), |usage| usage.held),
        memory_peak: usage.map_or(Bytes(0), |usage| usage.peak),
        cores_limit: limits.1.map(|cores| cores.0.to_f64()),
        refused: usage.map_or(0, |usage| usage.refused),
        busy_seconds: usage.and_then(|usage| usage.busy).map(|busy| busy.as_secs_f64()),
        throttled_seconds: usage.map_or(0.0, |usage| usage.throttled.as_secs_f64()),
        is_enforced: true,
    }
}

fn allot(card: &mut CardStatus, tenant: &TenantStatus) {
    card.allotted.0 += tenant.memory_limit.unwrap_or_default().0;
    card.allotted_cores += tenant.cores_limit.unwrap_or(0.0);
}

fn of_runs(cards: Vec<Card>, tenancies: &[Tenancy]) -> (Vec<CardStatus>, Vec<TenantStatus>) {
    let (count, mut statuses, mut tenants) = (cards.len(), Vec::new(), Vec::new());
    for Card { mut status, mut processes, .. } in cards {
        let uuid = status.uuid;
        processes.retain(|(process, _)| process.has_loaded(LIBRARY_FILE).is_ok_and(|is_loaded| !is_loaded));
        // A run inside another is a part of that one's figures.
        for tenancy in tenancies.iter().filter(|tenancy| !tenancy.run.is_nested) {
            let root = tenancy.run.root();
            let strays = processes.iter().filter(|(process, _)| process.lineage().any(|it| Some(it) == root));
            let unbooked: u64 = strays.map(|(_, held)| held.0).sum();
            if unbooked > 0 || tenancy.is_on(uuid, count) {
                let limits = (tenancy.cap(uuid, status.total), tenancy.cores());
                let mut tenant = tenant(&tenancy.run.name, uuid, limits, tenancy.usage_of(uuid));
                tenant.memory_used.0 = tenant.memory_used.0.saturating_add(unbooked);
                (tenant.memory_peak, tenant.is_enforced) =
                    (tenant.memory_peak.max(tenant.memory_used), unbooked == 0);
                allot(&mut status, &tenant);
                tenants.push(tenant);
            }
        }
        statuses.push(status);
    }
    (statuses, tenants)
}

/// Under the shim, NVML already gives the cap as the card's size.
fn from_inside(cards: Vec<Card>, around: &Surroundings) -> Result<(Vec<CardStatus>, Vec<TenantStatus>)> {
    let read = |path: PathBuf| {
        Policy::read(&path).with_context(|| format!("cannot read the policy {}", path.display()))
    };
    let policies = around.policies().into_iter().map(read).collect::<Result<Vec<_>>>()?;
    let usage = around.any_ledger().map(|ledger| usage::read(&ledger)).transpose()?.unwrap_or_default();
    let variables = around.variables()?;
    let (name, is_enforced) =
        (if around.is_container { "this container" } else { "this run" }, process::is_shim_loaded());

    let allowed = cards
        .into_iter()
        .map(|card| card.status)
        .filter(|card| policies.iter().all(|it| it.allows(card.uuid)));
    let with_tenant = |mut card: CardStatus| {
        let asked = variables.on_card(Some(card.index as usize));
        let cores =
            policies.iter().map(|policy| policy.share).chain(asked).filter_map(|share| share.cores).min();
        let caps = policies.iter().filter_map(|policy| policy.cap(card.uuid, card.total));
        let cap = caps.chain(asked.iter().filter_map(|share| Some(share.memory?.on_card(card.total)))).min();
        let cap = cap.map(|cap| if is_enforced { card.total } else { cap });
        let used = usage.cards.iter().find(|used| used.uuid == card.uuid);
        let tenant = TenantStatus { is_enforced, ..tenant(name, card.uuid, (cap, cores), used) };
        allot(&mut card, &tenant);
        (card, tenant)
    };
    Ok(allowed.map(with_tenant).unzip())
}
