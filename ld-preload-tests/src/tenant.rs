//! Starts any number of processes in one tenant.
//!
//! `aliquot run` defines a tenant by the environment that it gives its command. A test captures that environment
//! once, and then starts its own children with it.

use std::ffi::OsStr;
use std::process::Command;

use crate::binaries::probe_program;
use crate::commands::stdout_of;
use crate::probe::Probe;
use crate::route::Route;

/// The environment of one tenant.
pub struct Tenant {
    environment: Vec<(String, String)>,
}

impl Tenant {
    /// Captures the environment that a command prefix, such as `aliquot run --cores 30 --`, gives its command.
    pub fn of(prefix: &mut Command) -> Self {
        let environment = stdout_of(prefix.args(["env", "-0"]));
        let pairs = environment.split('\0').filter_map(|entry| entry.split_once('='));
        Self { environment: pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect() }
    }

    /// Returns a command that runs `program` in the tenant.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(self.environment.iter().cloned());
        command
    }

    /// Returns the same tenant with a variable added or replaced.
    pub fn with(&self, name: &str, value: &str) -> Self {
        Self { environment: self.environment.iter().cloned().chain([(name.into(), value.into())]).collect() }
    }

    /// Returns the value of one of its variables.
    pub fn variable(&self, name: &str) -> &str {
        &self.environment.iter().rfind(|(known, _)| known == name).expect("the variable is set").1
    }

    /// Returns the memory that its ledger charges it for on a card, as `nvidia-smi` in the tenant would show it.
    pub fn charged_bytes(&self, card: usize) -> u64 {
        let [_total, _free, used] = self.probe(Route::DLSYM).ok(&format!("nvml-memory {card}"));
        used
    }

    /// Starts a probe that has not initialised CUDA.
    pub fn probe(&self, route: Route) -> Probe {
        let mut command = self.command(probe_program(route));
        if let Route::LookUp(method) = route {
            command.arg(method);
        }
        Probe::start(&mut command)
    }

    /// Starts a probe that has a CUDA context on the first card.
    pub fn cuda(&self) -> Probe {
        self.probe(Route::RESOLVER).with_context()
    }
}
