//! Decides whether the cards have room for a raised share, beside what the user's other runs have booked and what
//! all other processes hold.

use aliquot_share::{Bytes, Cores, Memory, Share};
use anyhow::{Context, Result, anyhow, ensure};

use crate::host::cards::{Card, Cards};
use crate::host::runs::{Register, Run};
use crate::host::tenants::Tenant;

/// Cores are added up in hundredths of a percent, so that the sum is exact.
const WHOLE_CARD: u64 = 10_000;

/// Fails unless the change from `old` to `new` fits on every card that `run` uses. If the run has used no card yet,
/// it is enough that the change fits on one.
pub fn require(register: &Register, run: &Run, old: Share, new: Share) -> Result<()> {
    let machine = run.simulated_machine.as_deref();
    let cards = Cards::open(machine)
        .and_then(|cards| cards.read())
        .context("cannot tell whether the card has room")?;
    let (own, others): (Vec<_>, Vec<_>) =
        Tenant::read_all(register, machine).into_iter().partition(|tenant| tenant.run.ledger == run.ledger);
    let own = own.first().with_context(|| format!("{} has ended", run.name))?;

    let require_on = |card: &Card| {
        // A tenant that has used no card yet may still choose this one.
        let may_use_card = |other: &&Tenant| {
            cards.len() == 1 || other.used_cards.is_empty() || other.usage_on(card.status.uuid).is_some()
        };
        let neighbours: Vec<_> = others.iter().filter(may_use_card).collect();
        if let Some((old, new)) = old.memory.zip(new.memory) {
            require_memory(card, memory_room(card, own, &neighbours), old, new)?;
        }
        if let Some((old, new)) = old.cores.zip(new.cores) {
            require_cores(card, cores_room(&neighbours), old, new)?;
        }
        Ok(())
    };
    if own.used_cards.is_empty() {
        let on_any_card = cards.iter().map(require_on).reduce(Result::or);
        return on_any_card.unwrap_or_else(|| Err(anyhow!("no card answers")));
    }
    own.used_cards.iter().try_for_each(|used| {
        let silent = || format!("cannot tell whether {} has room: it does not answer", used.uuid);
        require_on(cards.iter().find(|card| card.status.uuid == used.uuid).with_context(silent)?)
    })
}

/// Returns the most memory that `own` could hold on a card. That is what is free or already its own, less what its
/// neighbours have booked and not yet taken.
fn memory_room(card: &Card, own: &Tenant, neighbours: &[&Tenant]) -> Bytes {
    let held = |tenant: &Tenant| tenant.usage_on(card.status.uuid).map_or(0, |usage| usage.held.0);
    let untaken =
        |other: &&Tenant| other.cap_on(&card.status).map_or(0, |cap| cap.0.saturating_sub(held(other)));
    Bytes(card.free.0.saturating_add(held(own)).saturating_sub(neighbours.iter().map(untaken).sum()))
}

/// Returns the percentage of a card's time that the neighbours have not booked.
fn cores_room(neighbours: &[&Tenant]) -> f64 {
    let booked =
        neighbours.iter().filter_map(|other| other.cores()).map(|cores| cores.0.of(WHOLE_CARD)).sum();
    WHOLE_CARD.saturating_sub(booked) as f64 / 100.0
}

fn require_memory(card: &Card, room: Bytes, old: Memory, new: Memory) -> Result<()> {
    let (index, total) = (card.status.index, card.status.total);
    // The driver reserves a part of the card that no tenant can get. A cap of 100% therefore needs only the rest.
    let usable = Bytes(card.free.0 + card.status.used.0);
    let wanted = new.on_card(total);
    ensure!(
        wanted <= old.on_card(total) || wanted.min(usable) <= room,
        "card {index} has no room for memory {new}: others hold or have booked all but {}Mi",
        room.mib()
    );
    ensure!(
        !matches!(new, Memory::Size(size) if size > total),
        "card {index} has no room for memory {new}: it has {total}"
    );
    Ok(())
}

fn require_cores(card: &Card, room_percent: f64, old: Cores, new: Cores) -> Result<()> {
    ensure!(
        new <= old || new.0.to_f64() <= room_percent,
        "card {} has no room for cores {new}: others have booked all but {room_percent}%",
        card.status.index
    );
    Ok(())
}
