//! Checks that the shim is loaded in a process, and that it can use the tenant's ledger.

use std::path::Path;

use aliquot_share::Bytes;
use aliquot_share::effective::ProcessEnv;
use aliquot_share::locations::{LEDGER_VARIABLE, LIBRARY_FILE, PRELOAD_LIST};
use aliquot_share::usage::{self, CardUsage};

use super::finding::Finding;
use crate::host::preload;
use crate::host::process::Process;
use crate::output;

/// Reports whether the shim is loaded, and the likely cause if it is not.
pub fn check_library(process: Process, env: &ProcessEnv, is_loaded: bool) -> Finding {
    if is_loaded {
        return Finding::ok("library", format!("{LIBRARY_FILE} is loaded"));
    }
    let cause = why_not_loaded(process, env);
    Finding::fault("library", format!("{LIBRARY_FILE} is not loaded, so nothing is limited: {cause}"))
}

fn why_not_loaded(process: Process, env: &ProcessEnv) -> String {
    if let Some(obstacle) = preload::find_obstacle(&process.proc_dir().join("exe")) {
        return format!("the program {}", obstacle.cause);
    }
    if process.has_loaded("ld-musl").unwrap_or(false) {
        return "the program uses musl, and not glibc".into();
    }
    let list = std::fs::read_to_string(env.resolve(PRELOAD_LIST.as_ref())).unwrap_or_default();
    let variable = env.variable("LD_PRELOAD").unwrap_or_default().to_string_lossy();
    let mut entries = [&*list, &variable].into_iter().flat_map(|text| text.split([':', ' ', '\t', '\n']));
    match entries.find(|entry| entry.ends_with(LIBRARY_FILE)) {
        None if env.is_container() => format!("{PRELOAD_LIST} is missing or does not name it"),
        None => "LD_PRELOAD does not name it; add to that variable, and do not replace it".into(),
        Some(entry) if entry.contains('/') && !env.resolve(entry.as_ref()).exists() => {
            format!("{entry} does not exist")
        }
        Some(entry) => format!("the loader refused {entry}; it may be unreadable, or on a noexec mount"),
    }
}

/// Reports the tenant's usage from its ledger, or why the shim cannot use that ledger.
pub fn check_ledger(env: &ProcessEnv) -> Finding {
    let Ok(path) = env.ledger() else {
        return Finding::fault("ledger", format!("{LEDGER_VARIABLE} is not set, so CUDA will not start"));
    };
    // The file itself may be missing, because the tenant's first CUDA process creates it.
    let resolved = env.resolve(&path);
    if !resolved.parent().is_some_and(Path::is_dir) {
        let text = format!("the folder of {} does not exist, so CUDA will not start", path.display());
        return Finding::fault("ledger", text);
    }
    match usage::read(&resolved) {
        Ok(usage) => Finding::ok("ledger", describe_usage(&usage.cards)),
        Err(error) => Finding::fault("ledger", error.to_string()),
    }
}

fn describe_usage(cards: &[CardUsage]) -> String {
    // The sums saturate, because the tenant can write any number into its ledger.
    let held = cards.iter().map(|card| card.held.0).fold(0, u64::saturating_add);
    let refused = cards.iter().map(|card| card.refused).fold(0, u64::saturating_add);
    let throttled_seconds = cards.iter().fold(0.0, |sum, card| sum + card.throttled.as_secs_f64());
    format!(
        "{} held, {} refused, {} throttled",
        output::size(Bytes(held)),
        output::counted(refused as usize, "request"),
        output::duration(throttled_seconds)
    )
}
