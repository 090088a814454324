//! `aliquot set`: changes the share of a named run while it runs.

use std::io::Write;
use std::str::FromStr;

use aliquot_share::policy::Policy;
use aliquot_share::{Bytes, Cores, InvalidValue, Memory, Share};
use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::host::cards::{Card, Cards};
use crate::host::home::Home;
use crate::host::process::{self, Process};
use crate::host::process_env::Surroundings;
use crate::host::runs::{Register, Run, Tenancy};
use crate::output;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
pub struct Options {
    /// The name that the tenant was given by `aliquot run --name`
    name: String,

    /// Memory on each card, as a size (4Gi), a part of the card (25%) or `none` [default: as it is]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, group = "change")]
    memory: Option<Limit<Memory>>,

    /// Percent of each card's time (30), or `none` [default: as it is]
    #[arg(long, value_name = "PERCENT", allow_hyphen_values = true, group = "change")]
    cores: Option<Limit<Cores>>,
}

#[derive(Clone, Copy)]
struct Limit<T>(Option<T>);

impl<T: FromStr<Err = InvalidValue>> FromStr for Limit<T> {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let is_none = ["none", "unlimited"].iter().any(|word| text.trim().eq_ignore_ascii_case(word));
        (!is_none).then(|| text.parse()).transpose().map(Self)
    }
}

pub fn run(options: Options) -> Result<()> {
    let home = Home::open()?;
    let register = Register::of(&home)?;
    let _alone = register.lock()?;
    let runs = register.living();
    let run = find(&runs, options.name.trim())?;

    let path = run.policies.last().context("the run has no policy")?;
    let old = Policy::read(path).with_context(|| format!("cannot read the policy {}", path.display()))?.share;
    let new = Share {
        memory: options.memory.map_or(old.memory, |limit| limit.0),
        cores: options.cores.map_or(old.cores, |limit| limit.0),
        ..old
    };
    if may_be_a_raise(old, new) {
        ensure!(
            !is_inside_a_tenant(&runs)?,
            "a share cannot be raised from inside a tenant; do it from outside"
        );
        // The share around it is booked already, and bounds it.
        if !run.is_nested {
            require_room(&register, run, old, new)?;
        }
    }
    home.named_policy(&run.name, new)?;
    let note = if run.is_nested { ", within the share of the tenant that it runs in" } else { "" };
    Ok(writeln!(std::io::stdout(), "{} now has {}{note}", run.name, output::share(new))?)
}

fn find<'a>(runs: &'a [Run], name: &str) -> Result<&'a Run> {
    let named = || runs.iter().filter(|run| run.is_named);
    if let Some(run) = named().find(|run| run.name == name) {
        return Ok(run);
    }
    ensure!(
        runs.iter().all(|run| run.name != name),
        "{name} was started without --name, so its share is fixed"
    );
    match Vec::from_iter(named().map(|run| &*run.name)).join(", ").as_str() {
        "" => bail!("no run of yours is called {name:?}; start one with `aliquot run --name`"),
        names => bail!("no run of yours is called {name:?}; those with a name are {names}"),
    }
}

/// A size and a percentage cannot be compared without the card, so a change from one to the other may be.
fn may_be_a_raise(old: Share, new: Share) -> bool {
    let more_memory = match (old.memory, new.memory) {
        (None, _) => false,
        (Some(Memory::Size(old)), Some(Memory::Size(new))) => new > old,
        (Some(Memory::Part(old)), Some(Memory::Part(new))) => new > old,
        _ => true,
    };
    more_memory || old.cores.is_some_and(|old| new.cores.is_none_or(|new| new > old))
}

/// A tenant's child that has lost its variables is still its child.
fn is_inside_a_tenant(runs: &[Run]) -> Result<bool> {
    let roots = Vec::from_iter(runs.iter().filter_map(Run::root));
    let around = Surroundings::of(Process::this())?;
    let has_traces = !around.policies().is_empty() || around.ledger().is_some() || process::is_shim_loaded();
    Ok(has_traces || Process::this().lineage().any(|ancestor| roots.contains(&ancestor)))
}

/// On every card that the run uses, or on some card if it has used none yet.
fn require_room(register: &Register, run: &Run, old: Share, new: Share) -> Result<()> {
    let machine = run.simulated_machine.as_deref();
    let cards = Cards::open(machine)
        .and_then(|cards| cards.read())
        .context("cannot tell whether the card has room")?;
    let (own, others): (Vec<_>, Vec<_>) = register
        .tenancies(machine)
        .into_iter()
        .filter(|it| !it.run.is_nested)
        .partition(|it| it.run.ledger == run.ledger);
    let own = own.first().with_context(|| format!("{} has ended", run.name))?;

    let check = |card: &Card| {
        // One that has yet to use a card may choose this one.
        let may_be_here =
            |other: &&Tenancy| other.cards.is_empty() || other.is_on(card.status.uuid, cards.len());
        let neighbours = Vec::from_iter(others.iter().filter(may_be_here));
        Room::on(card, own, &neighbours).admit(card, old, new)
    };
    if own.cards.is_empty() {
        return cards.iter().map(check).reduce(Result::or).unwrap_or_else(|| Err(anyhow!("no card answers")));
    }
    own.cards.iter().try_for_each(|used| {
        let card = cards.iter().find(|card| card.status.uuid == used.uuid);
        check(
            card.with_context(|| format!("cannot tell whether {} has room: it does not answer", used.uuid))?,
        )
    })
}

/// The most that one tenant could have of a card.
struct Room {
    memory: Bytes,
    cores: f64,
}

impl Room {
    /// What is free or the tenant's own, less what its neighbours have been promised and have yet to take.
    fn on(card: &Card, own: &Tenancy, neighbours: &[&Tenancy]) -> Self {
        let (uuid, total) = (card.status.uuid, card.status.total);
        let held = |tenancy: &Tenancy| tenancy.usage_of(uuid).map_or(0, |usage| usage.held.0);
        let untaken =
            |other: &&Tenancy| other.cap(uuid, total).map_or(0, |cap| cap.0.saturating_sub(held(other)));
        let hundredths: u64 =
            neighbours.iter().filter_map(|other| other.cores()).map(|it| it.0.of(10_000)).sum();
        Self {
            memory: Bytes(
                card.free.0.saturating_add(held(own)).saturating_sub(neighbours.iter().map(untaken).sum()),
            ),
            cores: 10_000_u64.saturating_sub(hundredths) as f64 / 100.0,
        }
    }

    fn admit(&self, card: &Card, old: Share, new: Share) -> Result<()> {
        let (index, total) = (card.status.index, card.status.total);
        if let Some((old, new)) = old.memory.zip(new.memory) {
            // What the driver keeps of the card is nobody's, so a cap that covers it asks for no more.
            let usable = Bytes(card.free.0 + card.status.used.0);
            let (wanted, room) = (new.on_card(total), self.memory.mib());
            let fits = wanted <= old.on_card(total) || wanted.min(usable) <= self.memory;
            ensure!(
                fits,
                "card {index} has no room for memory {new}: others hold or have booked all but {room}Mi"
            );
            ensure!(
                !matches!(new, Memory::Size(size) if size > total),
                "card {index} has no room for memory {new}: it has {total}"
            );
        }
        if let Some((old, new)) = old.cores.zip(new.cores) {
            let fits = new <= old || new.0.to_f64() <= self.cores;
            ensure!(
                fits,
                "card {index} has no room for cores {new}: others have booked all but {}%",
                self.cores
            );
        }
        Ok(())
    }
}
