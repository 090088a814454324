//! Keeps the latest two statuses from a source, because rates come from the difference between them.

use std::time::Duration;

use aliquot_share::status::Status;
use anyhow::Result;
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::source::{STALE_AFTER_MS, Source};
use super::{status, table};
use crate::output;

/// The source is read this often.
pub const INTERVAL: Duration = Duration::from_secs(1);

/// Holds a source, and what has lately been read from it.
pub struct Watch {
    source: Source,
    latest: Status,
    /// The status before the latest, which has an earlier time.
    previous: Option<Status>,
    /// The error of the last read, if it failed. The old figures stay on display below it.
    failure: Option<String>,
}

impl Watch {
    /// Reads the first status.
    pub fn start(source: Source) -> Result<Self> {
        Ok(Self { latest: source.read()?, source, previous: None, failure: None })
    }

    /// Reads the source again.
    pub fn update(&mut self) {
        self.failure = None;
        match self.source.read() {
            // The agent has not written its next status yet.
            Ok(status) if status.unix_ms == self.latest.unix_ms => {}
            Ok(status) => self.previous = Some(std::mem::replace(&mut self.latest, status)),
            Err(error) => self.failure = Some(output::printable(&format!("{error:#}"))),
        }
    }

    /// Returns whether two statuses have been read, so that rates can be shown.
    pub fn has_rates(&self) -> bool {
        self.previous.is_some()
    }

    /// Returns a few words that say what is being watched.
    pub fn title(&self) -> String {
        output::printable(&self.source.title())
    }

    /// Returns the lines to display: any warnings, and then the table.
    pub fn lines(&self, width: usize) -> Vec<Line<'static>> {
        let age_ms = status::unix_ms().saturating_sub(self.latest.unix_ms);
        let stale = (age_ms > STALE_AFTER_MS)
            .then(|| format!("These figures are {} old", output::duration(age_ms as f64 / 1e3)));
        let warnings =
            stale.into_iter().chain(self.failure.clone()).map(|warning| warning.red().bold().into());
        warnings.chain(table::lines(&self.latest, self.previous.as_ref(), width)).collect()
    }
}
