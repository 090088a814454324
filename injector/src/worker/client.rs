//! The parent's end of the protocol: it starts a worker process, sends it requests and reads its answers.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use aliquot_share::locations::{
    CORES_VARIABLE, LEDGER_VARIABLE, LOG_VARIABLE, MEMORY_VARIABLE, POLICY_VARIABLE,
};
use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;

use super::cuda::Route;
use super::protocol::Request;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// Holds a running worker process, and kills it when dropped.
pub struct Worker {
    process: Child,
    answers: Receiver<String>,
}

impl Worker {
    /// Starts a worker that has these extra variables, and waits until it has a CUDA context. The worker runs under
    /// `aliquot run FLAGS`, or on its own if there are no flags.
    pub fn start(flags: &[&str], variables: &[(&str, &OsStr)], route: Route) -> Result<Self> {
        let aliquot = std::env::current_exe()?;
        let mut command = Command::new(&aliquot);
        if !flags.is_empty() {
            command.arg("run").args(flags).arg("--").arg(aliquot);
        }
        for variable in
            ["CUDA_VISIBLE_DEVICES", POLICY_VARIABLE, LEDGER_VARIABLE, MEMORY_VARIABLE, CORES_VARIABLE]
        {
            command.env_remove(variable);
        }
        // A worker is meant to hit its cap, so the shim's warnings about that are turned off.
        command.env(LOG_VARIABLE, std::env::var_os(LOG_VARIABLE).unwrap_or("error".into()));
        command.arg("worker").envs(variables.iter().copied()).stdin(Stdio::piped()).stdout(Stdio::piped());

        let mut process = command.spawn().context("cannot start a worker")?;
        let lines = BufReader::new(process.stdout.take().context("a worker has no output")?).lines();
        // A thread reads the answers, because a channel has a timeout and a pipe does not.
        let (sender, answers) = mpsc::channel();
        std::thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        let mut worker = Self { process, answers };
        worker.ask::<()>(&Request::Start(route))?;
        Ok(worker)
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Makes the worker load its kernel now. Otherwise the kernel is loaded, and takes memory, at its first use.
    pub fn load_kernel(&mut self) -> Result<()> {
        self.ask::<f64>(&Request::TimeKernel { rounds: 0 }).map(drop)
    }

    /// Sends a request, and waits for its answer.
    pub fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        self.send(request)?;
        self.receive()
    }

    /// Sends a request without waiting, so that several workers can work at once. [`Self::receive`] must read the
    /// answer before the next one is asked for.
    pub fn send(&mut self, request: &Request) -> Result<()> {
        let line = serde_json::to_string(request)?;
        // The write fails if the worker has ended. `receive` then gives a better error, with the exit status.
        let _ = writeln!(self.process.stdin.as_ref().context("a worker has no input")?, "{line}");
        Ok(())
    }

    /// Waits for the answer to the last request.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        match self.answers.recv_timeout(ANSWER_TIMEOUT) {
            Ok(line) => serde_json::from_str::<Result<T, String>>(&line)?.map_err(anyhow::Error::msg),
            Err(RecvTimeoutError::Timeout) => {
                // Kill the worker, or its late answer would be taken for the answer to the next request.
                self.process.kill()?;
                bail!("a worker gave no answer for {} s", ANSWER_TIMEOUT.as_secs())
            }
            Err(RecvTimeoutError::Disconnected) => bail!("a worker ended with {}", self.process.wait()?),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
