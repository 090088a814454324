//! Starts and stops a long-running program. The `main` functions of the webhook and the agent call it, so
//! both log, exit and react to signals in the same way.

use std::io::Write;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

#[allow(deprecated, reason = "the retired items keep their paths")]
pub use crate::compat::Complaint;
#[doc(hidden)]
pub use crate::failure_log::FailureLog;
use crate::text::printable;

/// A longer line in the log is cut. An error can quote a whole answer of the API server's.
const MAX_LINE_CHARS: usize = 4000;

/// Sets up logging, runs `work` to its end, and prints its error under the name `program`.
/// The runtime has two threads however large the machine is, which keeps memory small.
pub fn main(program: &str, work: impl Future<Output = Result<()>>) -> ExitCode {
    let level = env_logger::Env::new().filter_or(aliquot_share::locations::LOG_VARIABLE, "info");
    env_logger::Builder::from_env(level)
        .format(|out, record| {
            let message = printable(&record.args().to_string(), MAX_LINE_CHARS);
            writeln!(out, "[{} {:<5}] {message}", out.timestamp(), record.level())
        })
        .init();
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let outcome = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(work);
        // Do not wait for the other tasks: one that is stuck in a hung driver would keep the process alive.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{program}: {}", printable(&format!("{error:#}"), MAX_LINE_CHARS));
            ExitCode::FAILURE
        }
    }
}

/// Installs handlers for SIGTERM and SIGINT at once, and returns a future that completes when either arrives.
pub fn termination() -> Result<impl Future<Output = ()> + Send + 'static> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    })
}

/// Returns the time since the Unix epoch.
pub fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
