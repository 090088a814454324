//! Decides the policies and the ledger folder of a tenant that gets its cards through a claim. `modes::dra`
//! writes them, and `observe` uses the same functions to report the tenant's limit and read its ledger.

use std::path::{Path, PathBuf};

use aliquot_cluster::{Card, Tenant};
use aliquot_share::locations::{CEILING_FILE, POLICY_FILE};
use aliquot_share::policy::Policy;
use aliquot_share::{Bytes, Share, Uuid};

/// Returns a tenant's memory cap on a card. The cap follows the `current` share, but never exceeds the share
/// that was booked, so editing a pod's annotations cannot take a neighbour's room.
pub fn memory_cap(booked: &Tenant, current: Share, usable_mib: u64) -> Bytes {
    let card = Card { usable_mib, ..Card::default() };
    Bytes::from_mib(card.mib_for(current.memory).min(card.mib_for(booked.share.memory)))
}

/// Returns the policies for a tenant's `current` share, each with the name of its file. `cards` has the UUID and
/// usable MiB of each of the tenant's cards. The main policy lists those cards, which denies the tenant all others.
///
/// The shim makes a floor of the cores in the main policy. A tenant that booked no cores therefore has a ceiling file,
/// which holds any cores that a resize gives it. The priority is always the booked one.
pub fn policies(
    booked: &Tenant,
    current: Share,
    cards: impl Iterator<Item = (Uuid, u64)>,
    has_ceiling_file: bool,
) -> Vec<(&'static str, Policy)> {
    let caps = cards.map(|(uuid, usable_mib)| (uuid, memory_cap(booked, current, usable_mib)));
    let cores = current.cores.into_iter().chain(booked.share.cores).min();
    let time = Share { cores, burst: current.burst, ..Share::default() };
    let (main, ceiling) = if has_ceiling_file { (Share::default(), Some(time)) } else { (time, None) };
    let main =
        Policy { share: Share { priority: booked.share.priority, ..main }, cards: Some(caps.collect()) };
    [(POLICY_FILE, main)].into_iter().chain(ceiling.map(|share| (CEILING_FILE, share.into()))).collect()
}

/// Returns the folder under which each claim has a folder of ledgers, named after the claim's UID.
pub fn ledgers_root(run_dir: &Path) -> PathBuf {
    run_dir.join("ledgers")
}

/// Returns the host's path of the folder that holds one tenant's ledger.
pub fn ledger_dir(run_dir: &Path, claim_uid: &str, container: &str) -> PathBuf {
    ledgers_root(run_dir).join(claim_uid).join(container)
}
