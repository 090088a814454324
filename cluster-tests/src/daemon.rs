//! Runs a server, such as etcd or Prometheus, for as long as a test needs it.

use std::fs::File;
use std::path::Path;
use std::process::{Child, Command};

/// Holds a process, and kills it when dropped.
pub struct Daemon(pub Child);

impl Daemon {
    /// Starts a command and sends its output to the file `log`.
    pub fn start(command: &mut Command, log: &Path) -> Self {
        let log = File::create(log).unwrap();
        Self(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
