//! `aliquot set` changes the share of a named run while it runs.
//!
//! It rewrites the run's policy file, which the shim watches. A cut is always allowed. A raise must come from
//! outside every tenant, and `room` checks that the card has room for it.

mod room;

use std::io::{self, Write};
use std::str::FromStr;

use aliquot_share::effective::ProcessEnv;
use aliquot_share::policy::Policy;
use aliquot_share::{Cores, InvalidValue, Memory, Share};
use anyhow::{Context, Result, bail, ensure};

use crate::host::home::Home;
use crate::host::preload;
use crate::host::process::Process;
use crate::host::runs::{Register, Run};
use crate::output;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
pub struct Options {
    /// The name that the tenant was given by `aliquot run --name`
    name: String,

    /// Memory on each card, as a size (4Gi), a percentage of the card (25%) or `none` [default: unchanged]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, group = "change")]
    memory: Option<Limit<Memory>>,

    /// Percentage of each card's time, such as 30, or `none` [default: unchanged]
    #[arg(long, value_name = "PERCENT", allow_hyphen_values = true, group = "change")]
    cores: Option<Limit<Cores>>,
}

/// Holds the value of a flag: an amount, or `None` to remove the limit.
#[derive(Clone, Copy)]
struct Limit<T>(Option<T>);

impl<T: FromStr<Err = InvalidValue>> FromStr for Limit<T> {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let is_none = ["none", "unlimited"].iter().any(|word| text.trim().eq_ignore_ascii_case(word));
        Ok(Self(if is_none { None } else { Some(text.parse()?) }))
    }
}

pub fn run(options: Options) -> Result<()> {
    let home = Home::open()?;
    let register = Register::open(&home)?;
    // The lock keeps two raises from both taking the same room.
    let _lock = register.lock()?;
    let runs = register.live_runs();
    let run = find_named(&runs, options.name.trim())?;

    let path = run.own_policy()?;
    let old = Policy::read(path).with_context(|| format!("cannot read the policy {}", path.display()))?.share;
    let new = Share {
        memory: options.memory.map_or(old.memory, |limit| limit.0),
        cores: options.cores.map_or(old.cores, |limit| limit.0),
        ..old
    };
    if may_be_a_raise(old, new) {
        ensure!(
            !is_inside_a_tenant(&runs),
            "a share cannot be raised from inside a tenant; do it from outside"
        );
        // A nested run needs no room of its own: it is bounded by the outer share, which is already booked.
        if !run.is_nested {
            room::require(&register, run, old, new)?;
        }
    }
    home.write_named_policy(&run.name, new)?;
    let note = if run.is_nested { ", within the share of the tenant that it runs in" } else { "" };
    Ok(writeln!(io::stdout(), "{} now has {}{note}", run.name, output::share(new))?)
}

fn find_named<'a>(runs: &'a [Run], name: &str) -> Result<&'a Run> {
    let named = || runs.iter().filter(|run| run.is_named);
    if let Some(run) = named().find(|run| run.name == name) {
        return Ok(run);
    }
    if runs.iter().any(|run| run.name == name) {
        bail!("{name} was started without --name, so its share is fixed");
    }
    match named().map(|run| &*run.name).collect::<Vec<_>>().join(", ").as_str() {
        "" => bail!("no run of yours is called {name:?}; start one with `aliquot run --name`"),
        names => bail!("no run of yours is called {name:?}; those with a name are {names}"),
    }
}

/// Returns whether `new` could allow more than `old`. A change between a size and a percentage counts as a raise,
/// because the two cannot be compared without a card.
fn may_be_a_raise(old: Share, new: Share) -> bool {
    let more_memory = match (old.memory, new.memory) {
        (None, _) => false,
        (Some(Memory::Size(old)), Some(Memory::Size(new))) => new > old,
        (Some(Memory::Part(old)), Some(Memory::Part(new))) => new > old,
        _ => true,
    };
    let more_cores = old.cores.is_some_and(|old| new.cores.is_none_or(|new| new > old));
    more_memory || more_cores
}

/// Returns whether this process belongs to a tenant. It also looks at the process's ancestors, because a tenant's
/// child can remove its own variables.
fn is_inside_a_tenant(runs: &[Run]) -> bool {
    let env = ProcessEnv::current();
    !env.policy_paths().is_empty()
        || env.assigned_ledger().is_some()
        || preload::is_shim_loaded()
        || runs.iter().any(|run| run.contains(Process::current()))
}
