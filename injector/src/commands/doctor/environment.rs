//! Finds the variables that limit a process. `/proc` shows only those that it started with, and a process that sets
//! its title overwrites even those. Its run's record then stands in for them.

use std::env;

use aliquot_share::effective::ProcessEnv;
use aliquot_share::locations::{BOARD_VARIABLE, LEDGER_VARIABLE, POLICY_VARIABLE};

use crate::host::home::Home;
use crate::host::process::Process;
use crate::host::survey;
use crate::host::tenants::Tenant;

/// Returns the innermost run that the process descends from, or else the one whose ledger it has mapped.
pub fn run_of(process: Process) -> Option<Tenant> {
    let maps = process.read("maps").unwrap_or_default();
    let has_mapped =
        |tenant: &Tenant| tenant.run.iter().any(|run| maps.contains(&*run.ledger.to_string_lossy()));
    let rank = |tenant: &Tenant| {
        let depth = tenant.run.as_ref().map_or(0, |run| run.policies.len()) as isize;
        if tenant.identity.contains(process) { depth } else { -depth }
    };
    let runs = survey::all_tenants(&Home::open().ok()?).into_iter().filter(|it| !it.identity.is_container);
    runs.filter(|run| run.identity.contains(process) || has_mapped(run)).max_by_key(rank)
}

/// Returns the variables that `aliquot run` gave the process.
pub fn from_record(process: Process, tenant: &Tenant) -> Option<ProcessEnv> {
    let run = tenant.run.as_ref()?;
    let mut variables = vec![
        (POLICY_VARIABLE.into(), env::join_paths(&run.policies).ok()?),
        (LEDGER_VARIABLE.into(), run.ledger.clone().into()),
    ];
    variables.extend(run.board.clone().map(|board| (BOARD_VARIABLE.into(), board.into())));
    Some(ProcessEnv::new(variables, Some(process.proc_dir())))
}
