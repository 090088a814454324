//! Runs Docker commands, and gives tests a handle on each container that they start.

use std::process::Command;

use ld_preload_tests::{Probe, TestMachine, stdout_of};

use crate::memory::memory_mib;

/// Returns the command `docker WORDS`.
pub fn docker(words: &str) -> Command {
    let mut command = Command::new("docker");
    command.args(words.split_whitespace());
    command
}

/// Runs a command that starts a probe in a container, and creates a context on `card`.
/// Returns the probe and its PID on the host.
pub fn start_probe(machine: &TestMachine, card: usize, command: &mut Command) -> (Probe, u32) {
    let before = machine.card(card);
    let probe = Probe::start(command).with_context();
    let pids = machine.card(card).processes.into_iter().filter_map(|process| process.pid);
    (probe, pids.into_iter().find(|&pid| before.process(pid).is_none()).expect("the probe is on the card"))
}

/// Holds a container's ID, and removes the container when dropped.
pub struct Container(pub String);

impl Container {
    /// Runs a command that starts a container in the background and prints its id.
    pub fn start(command: &mut Command) -> Self {
        Self(stdout_of(command).trim().to_owned())
    }

    /// Returns the command `docker exec FLAGS CONTAINER WORDS`.
    pub fn exec(&self, flags: &str, words: &str) -> Command {
        docker(&format!("exec --interactive {flags} {} {words}", self.0))
    }

    /// Returns all that the container has printed.
    pub fn log(&self) -> String {
        let output = docker("logs").arg(&self.0).output().unwrap();
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
    }

    /// Returns the host's PID of the container's first process.
    pub fn pid(&self) -> u32 {
        stdout_of(docker("inspect --format {{.State.Pid}}").arg(&self.0)).trim().parse().unwrap()
    }

    /// Returns the peak resident memory of the container's first process.
    pub fn peak_mib(&self) -> f64 {
        memory_mib(self.pid(), "VmHWM")
    }

    /// Runs `nvidia-smi --query-QUERY` in the container, and returns its output.
    pub fn nvidia_smi(&self, query: &str) -> String {
        stdout_of(&mut self.exec("", &format!("nvidia-smi --query-{query} --format=csv,noheader,nounits")))
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let _ = docker("rm --force").arg(&self.0).output();
    }
}
