//! Appends the limiter's events to the file that `ALIQUOT_TRACE` names. Many processes may share one file.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use aliquot_share::Uuid;
use aliquot_share::limiter::{Event, MAX_TRACE_BYTES, TraceLine};
use aliquot_share::locations::TRACE_VARIABLE;
use aliquot_share::time::Nanos;
use once_cell::race::OnceBox;

use crate::base::logging::warn_once;
use crate::base::{environment, shield};

/// Returns the trace's path. It is made absolute on the first call, because the program may change its folder.
fn path() -> Option<&'static Path> {
    static PATH: OnceBox<Option<PathBuf>> = OnceBox::new();
    let find = || std::path::absolute(environment::variable(TRACE_VARIABLE)?).ok();
    PATH.get_or_init(|| Box::new(find())).as_deref()
}

pub fn is_on() -> bool {
    path().is_some()
}

/// Appends one line for each event, if tracing is on.
pub fn write(card: Uuid, events: Vec<(Nanos, Event)>) {
    let Some(path) = path().filter(|_| !events.is_empty()) else { return };
    let (pid, card) = (std::process::id(), card.to_string());
    let line = |(at, event)| TraceLine { pid, card: card.clone(), at, event }.to_string() + "\n";
    if let Err(error) = append(path, &String::from_iter(events.into_iter().map(line))) {
        warn_once!("cannot write the trace {}: {error}", path.display());
    }
}

/// Opens the file anew each time, because some programs close every descriptor that they did not open.
fn append(path: &Path, lines: &str) -> io::Result<()> {
    let mut file = OpenOptions::new().append(true).create(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if file.metadata()?.len() + lines.len() as u64 > MAX_TRACE_BYTES {
        return Err(io::Error::other(format!("it has reached its limit of {} MiB", MAX_TRACE_BYTES >> 20)));
    }
    shield::write_without_signals(|| file.write_all(lines.as_bytes()))
}
