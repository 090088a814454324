//! `aliquot run` makes a program and all its children one tenant.
//!
//! It writes the policy, registers the run, sets the variables that preload the shim and lead it to the policy,
//! the ledger and the board, and then replaces itself with the program. No aliquot process stays behind.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use aliquot_share::Share;
use aliquot_share::locations::{
    BOARD_VARIABLE, LEDGER_VARIABLE, LIBRARY_FILE, POLICY_VARIABLE, TRACE_VARIABLE,
};
use anyhow::Result;

use crate::flags::ShareFlags;
use crate::host::home::Home;
use crate::host::runs::{self, Run};
use crate::host::{exec, preload, simulation};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    share: ShareFlags,

    /// A name for this run, which `aliquot top` shows and `aliquot set` needs to change its share
    #[arg(long, value_parser = runs::parse_name)]
    name: Option<String>,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Becomes the user's program, and so returns only if that fails.
pub fn run(options: Options) -> Result<()> {
    let home = Home::open()?;
    let program = Path::new(&options.command[0]);
    let mut command = Command::new(program);
    command.args(&options.command[1..]);

    // A named run is a tenant even with no limits, because `aliquot set` may give it some later.
    let share = options.share.share(&options.command).or(options.name.is_some().then(Share::default));
    options.share.refuse_detached_values(&options.command)?;

    let mut machine = None;
    if let Some(dir) = options.share.simulate {
        machine = Some(simulation::give_simulated_driver(&mut command, &home, dir)?);
    }
    if let Some(share) = share {
        if let Some(obstacle) = preload::find_obstacle(program) {
            let program = obstacle.program.display();
            eprintln!("aliquot: {program} {}, so the share cannot apply to it", obstacle.cause);
        }
        let run = runs::register_this_process(&home, options.name, program, share, machine.as_deref())?;
        let board = choose_board(&home, machine.as_deref())?;
        set_tenant_variables(&mut command, &home, &run, &board)?;
    }
    // With a relative path, children that start in other folders would each write a trace of their own.
    if let Some(trace) = env::var_os(TRACE_VARIABLE).and_then(|path| std::path::absolute(path).ok()) {
        command.env(TRACE_VARIABLE, trace);
    }
    Err(exec::replace_this_process(command))
}

/// Sets the variables that load the shim into `command`, and tell the shim where its tenant's files are.
fn set_tenant_variables(command: &mut Command, home: &Home, run: &Run, board: &Path) -> Result<()> {
    command.env(LEDGER_VARIABLE, &run.ledger).env(BOARD_VARIABLE, board);
    exec::append_path(command, POLICY_VARIABLE, run.own_policy()?);
    // A nested run inherits the shim, and a second copy would count every allocation twice. The shim goes last
    // in the list, because a sanitizer's runtime refuses to start unless it is first.
    if !preload::is_shim_loaded() {
        exec::append_path(command, "LD_PRELOAD", &home.shim_dir()?.join(LIBRARY_FILE));
    }
    Ok(())
}

/// Returns the board that the user's environment names, or else the default one. The path is absolute, so that it
/// also holds for children in other folders.
fn choose_board(home: &Home, simulated_machine: Option<&Path>) -> Result<PathBuf> {
    let Some(dir) = env::var_os(BOARD_VARIABLE).filter(|dir| !dir.is_empty()) else {
        return home.board_dir(simulated_machine);
    };
    // The memory and cores limits hold without a board, so this failure does not stop the run.
    if let Err(error) = std::fs::create_dir_all(&dir) {
        eprintln!("aliquot: cannot make the board {dir:?}, so this run cannot see other tenants: {error}");
    }
    Ok(std::path::absolute(dir)?)
}
