//! `aliquot run`: one process tree is one tenant.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use aliquot_share::Share;
use aliquot_share::locations::{
    BOARD_VARIABLE, LEDGER_VARIABLE, LIBRARY_FILE, POLICY_VARIABLE, TRACE_VARIABLE,
};
use aliquot_simulator::Machine;
use anyhow::{Result, ensure};

use crate::commands::simulator;
use crate::flags::ShareOptions;
use crate::host::exec;
use crate::host::home::Home;
use crate::host::preloadable;
use crate::host::process;
use crate::host::runs;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    share: ShareOptions,

    /// What `aliquot top` shows, and `aliquot set` changes the share by
    #[arg(long, value_parser = runs::name)]
    name: Option<String>,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(options: Options) -> Result<()> {
    let home = Home::open()?;
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]);

    let share = options.share.share(&options.command).or(options.name.is_some().then(Share::default));
    options.share.refuse_detached_burst_value(&options.command)?;
    let mut machine = None;
    if let Some(dir) = options.share.simulate {
        let program = Path::new(&options.command[0]);
        ensure!(
            dir.is_some() || Machine::open(program).is_err(),
            "write --simulate={}, with an equals sign",
            program.display()
        );
        machine = Some(supply_simulator(&mut command, &home, dir)?);
    }
    if let Some(share) = share {
        if let Some((program, cause)) = preloadable::obstacle(&options.command[0]) {
            eprintln!("aliquot: {} {cause}, so the share cannot apply to it", program.display());
        }
        let run = runs::enrol(&home, options.name, &options.command[0], share, machine.as_deref())?;
        command.env(LEDGER_VARIABLE, &run.ledger);
        let board = match env::var_os(BOARD_VARIABLE).filter(|value| !value.is_empty()) {
            Some(chosen) => chosen_board(chosen.as_ref())?,
            None => home.board(machine.as_deref())?,
        };
        command.env(BOARD_VARIABLE, board);
        run.policies
            .last()
            .into_iter()
            .for_each(|own| add_path(&mut command, POLICY_VARIABLE, own, Place::Last));
        // Once, or it would count twice. Last, because a sanitizer's runtime insists on being first.
        if !process::is_shim_loaded() {
            add_path(&mut command, "LD_PRELOAD", &home.shim()?.join(LIBRARY_FILE), Place::Last);
        }
    }
    // Children that start in other folders would each write a file of their own.
    if let Some(trace) = env::var_os(TRACE_VARIABLE).and_then(|path| std::path::absolute(path).ok()) {
        command.env(TRACE_VARIABLE, trace);
    }
    Err(exec::become_command(command))
}

/// The board that the user has named, as a path that also holds for children in other folders.
fn chosen_board(dir: &Path) -> Result<PathBuf> {
    // The share itself holds without a board, so the command still runs.
    if let Err(error) = std::fs::create_dir_all(dir) {
        eprintln!("aliquot: cannot make the board {dir:?}, so other tenants are unseen: {error}");
    }
    Ok(std::path::absolute(dir)?)
}

/// Has the loader give a command the simulated driver, for the machine in `dir` or the usual one.
pub fn supply_simulator(command: &mut Command, home: &Home, dir: Option<PathBuf>) -> Result<PathBuf> {
    let machine = simulator::chosen_machine(home, dir)?;
    command.env(aliquot_simulator::DIR_VARIABLE, &machine);
    add_path(command, "LD_LIBRARY_PATH", &home.simulated_driver()?, Place::First);
    Ok(machine)
}

/// For a command's `--simulate`: starts it again, since the loader reads its search path only at the start.
pub fn restart_on_simulator(simulate: Option<Option<PathBuf>>) -> Result<()> {
    const RESTARTED_VARIABLE: &str = "ALIQUOT_SIMULATING";
    let Some(dir) = simulate.filter(|_| env::var_os(RESTARTED_VARIABLE).is_none()) else { return Ok(()) };
    let mut again = Command::new(env::current_exe()?);
    again.args(env::args_os().skip(1)).env(RESTARTED_VARIABLE, "1");
    supply_simulator(&mut again, &Home::open()?, dir)?;
    Err(exec::become_command(again))
}

enum Place {
    First,
    Last,
}

/// Adds to a variable that is a list of paths.
fn add_path(command: &mut Command, variable: &str, path: &Path, place: Place) {
    let mut parts = Vec::from_iter(env::var_os(variable).filter(|present| !present.is_empty()));
    match place {
        Place::First => parts.insert(0, path.into()),
        Place::Last => parts.push(path.into()),
    }
    command.env(variable, parts.join(":".as_ref()));
}
