//! Starting and stopping a long-running program.

use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

/// Runs a program's work with logging, on two threads however large the machine.
pub fn main(program: &str, work: impl Future<Output = Result<()>>) -> ExitCode {
    let level = env_logger::Env::new().filter_or(aliquot_share::locations::LOG_VARIABLE, "info");
    env_logger::Builder::from_env(level).format_target(false).init();
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let outcome = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(work);
        // A call into a hung driver must not keep the process alive.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{program}: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Catches SIGTERM and SIGINT from now on, and gives a future that ends at the first.
pub fn termination() -> Result<impl Future<Output = ()> + Send + 'static> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    })
}

/// The time since 1970.
pub fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Logs a step's failure once, and not each time that it is tried again.
#[derive(Default)]
pub struct Complaint(Option<String>);

impl Complaint {
    /// Logs an error that differs from the last one, and passes a success on.
    pub fn about<T>(&mut self, outcome: Result<T>) -> Option<T> {
        let message = outcome.as_ref().err().map(|error| format!("{error:#}"));
        if let Some(message) = message.as_ref().filter(|_| message != self.0) {
            log::warn!("{message}");
        }
        self.0 = message;
        outcome.ok()
    }
}
