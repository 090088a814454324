//! Builds a [`Status`] from NVML, policies and ledgers. It has the same form as the status that a node's agent
//! writes, so the rest of `top` need not know where its figures came from.

use std::time::SystemTime;

use aliquot_share::effective::ProcessEnv;
use aliquot_share::locations::LIBRARY_FILE;
use aliquot_share::status::{CardStatus, Status, TenantStatus, VERSION};
use aliquot_share::usage::{self, CardUsage};
use aliquot_share::{Bytes, Cores, Uuid};
use anyhow::Result;

use crate::host::cards::Card;
use crate::host::preload;
use crate::host::tenants::{self, Tenant};

/// Returns the present time, in the unit of [`Status::unix_ms`].
pub fn unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

/// Returns the status of the user's runs, as seen from outside them.
pub fn of_runs(cards: Vec<Card>, tenants: &[Tenant]) -> Status {
    let is_only_card = cards.len() == 1;
    let mut status = empty_status();
    for Card { status: card, processes: mut unmanaged, .. } in cards {
        unmanaged.retain(|(process, _)| process.has_loaded(LIBRARY_FILE).is_ok_and(|is_loaded| !is_loaded));
        let mut rows = Vec::new();
        for tenant in tenants {
            // A child that has not loaded the shim is missing from the ledger, so its memory comes from NVML.
            let own_unmanaged = unmanaged.iter().filter(|(process, _)| tenant.run.contains(*process));
            let unmanaged_bytes: u64 = own_unmanaged.map(|(_, held)| held.0).sum();
            let usage = tenant.usage_on(card.uuid);
            // A run that has used no card yet can be placed only if the machine has just one.
            if usage.is_some() || unmanaged_bytes > 0 || is_only_card {
                let mut row = row(&tenant.run.name, card.uuid, tenant.cap_on(&card), tenant.cores(), usage);
                row.memory_used.0 = row.memory_used.0.saturating_add(unmanaged_bytes);
                row.memory_peak = row.memory_peak.max(row.memory_used);
                row.is_enforced = unmanaged_bytes == 0;
                rows.push(row);
            }
        }
        add_card(&mut status, card, rows);
    }
    status
}

/// Returns the status of the tenant that this process is in, on the cards that it may use.
pub fn of_own_tenant(cards: Vec<Card>, env: &ProcessEnv) -> Result<Status> {
    let sources = env.sources()?;
    let usage = env.ledger().ok().map(|ledger| usage::read(&ledger)).transpose()?.unwrap_or_default();
    let name = if env.is_container() { "this container" } else { "this run" };

    let mut status = empty_status();
    for Card { status: card, .. } in cards {
        let limits = tenants::own_limits(&sources, &card);
        if !limits.is_denied {
            let cores = sources.tightest_cores(Some(card.index as usize));
            let usage = usage.cards.iter().find(|usage| usage.uuid == card.uuid);
            let mut row = row(name, card.uuid, limits.cap, cores, usage);
            row.is_enforced = preload::is_shim_loaded();
            add_card(&mut status, card, vec![row]);
        }
    }
    Ok(status)
}

fn empty_status() -> Status {
    Status { version: VERSION, unix_ms: unix_ms(), cards: Vec::new(), tenants: Vec::new() }
}

/// Adds a card and its tenants to `status`, and totals the tenants' shares in the card's `allotted` fields.
fn add_card(status: &mut Status, mut card: CardStatus, rows: Vec<TenantStatus>) {
    for row in &rows {
        card.allotted.0 += row.memory_limit.unwrap_or_default().0;
        card.allotted_cores += row.cores_limit.unwrap_or(0.0);
    }
    status.cards.push(card);
    status.tenants.extend(rows);
}

/// Returns the figures of one tenant on one card.
fn row(
    name: &str,
    card: Uuid,
    cap: Option<Bytes>,
    cores: Option<Cores>,
    usage: Option<&CardUsage>,
) -> TenantStatus {
    TenantStatus {
        name: name.to_owned(),
        card,
        memory_limit: cap,
        memory_used: usage.map_or(Bytes(0), |usage| usage.held),
        memory_peak: usage.map_or(Bytes(0), |usage| usage.peak),
        cores_limit: cores.map(|cores| cores.0.to_f64()),
        refused: usage.map_or(0, |usage| usage.refused),
        busy_seconds: usage.and_then(|usage| usage.busy).map(|busy| busy.as_secs_f64()),
        throttled_seconds: usage.map_or(0.0, |usage| usage.throttled.as_secs_f64()),
        is_enforced: true,
    }
}
