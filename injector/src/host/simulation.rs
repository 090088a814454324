//! Implements `--simulate`, which several subcommands have: it chooses a simulated machine, and makes the loader
//! find the embedded simulated driver in place of NVIDIA's.
//!
//! A simulated machine is a folder that holds the cards' settings and state. Each user has a default one.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use aliquot_simulator::{DIR_VARIABLE, Error, Machine, Settings};
use anyhow::{Result, bail};

use super::home::Home;
use super::{embedded, exec};

/// Debian's loader searches the first of these folders, and Red Hat's searches the second.
const SYSTEM_LIBRARY_DIRS: [&str; 2] = ["/usr/lib", "/usr/lib64"];
/// This variable is set in a process that `restart_with_simulated_driver` has started.
const RESTARTED_VARIABLE: &str = "ALIQUOT_SIMULATING";

/// Returns the folder of the machine to use: the `named` one, or the one in the environment, or else the user's
/// default machine, which is created at its first use.
pub fn choose_machine(home: &Home, named: Option<PathBuf>) -> Result<PathBuf> {
    let from_environment = || env::var_os(DIR_VARIABLE).filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let Some(dir) = named.or_else(from_environment) else { return default_machine(home) };
    match Machine::open(&dir) {
        Ok(_) => Ok(std::path::absolute(dir)?),
        Err(missing @ Error::Missing(_)) => bail!("{missing}; make one with `aliquot simulator create`"),
        Err(error) => Err(error.into()),
    }
}

/// Returns whether `dir` holds a simulated machine.
pub fn is_machine(dir: &Path) -> bool {
    Machine::open(dir).is_ok()
}

fn default_machine(home: &Home) -> Result<PathBuf> {
    let dir = home.or_lasting().simulated_machine_dir()?;
    match Machine::create(&dir, &Settings::default()) {
        Err(Error::Exists(_)) => Machine::open(&dir)?,
        created => created?,
    };
    Ok(dir)
}

/// Sets the variables that make `command` load the simulated driver, and returns the folder of its machine.
pub fn give_simulated_driver(command: &mut Command, home: &Home, named: Option<PathBuf>) -> Result<PathBuf> {
    let machine = choose_machine(home, named)?;
    command.env(DIR_VARIABLE, &machine);
    exec::prepend_path(command, "LD_LIBRARY_PATH", &home.simulated_driver_dir()?);
    Ok(machine)
}

/// Starts this command again with the simulated driver, for a subcommand that loads the driver itself. The restart
/// is needed because the loader reads its search path only once. In the restarted process, this returns at once.
pub fn restart_with_simulated_driver(named: Option<PathBuf>) -> Result<()> {
    if env::var_os(RESTARTED_VARIABLE).is_some() {
        return Ok(());
    }
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env(RESTARTED_VARIABLE, "1");
    give_simulated_driver(&mut command, &Home::open()?, named)?;
    Err(exec::replace_this_process(command))
}

/// Returns the file name of each library of the simulated driver, with each path in a container to mount it at.
pub fn container_libraries() -> impl Iterator<Item = (&'static str, String)> {
    let libraries = embedded::SIMULATED_DRIVER.iter();
    libraries.flat_map(|&(name, _)| SYSTEM_LIBRARY_DIRS.map(|dir| (name, format!("{dir}/{name}"))))
}
