//! The outcome of one measurement, which becomes a row of the report.

use std::fmt::Display;

use anyhow::{Result, anyhow};
use serde::Serialize;

/// Says how a measurement is judged.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Pass,
    Fail,
    /// The row states a fact about the driver, and the shim works whichever way it turns out.
    Note,
    /// The measurement could not be made here.
    Skipped,
}

impl From<bool> for Verdict {
    fn from(passes: bool) -> Self {
        if passes { Self::Pass } else { Self::Fail }
    }
}

/// Holds a measurement and its verdict.
#[derive(Serialize)]
pub struct Finding {
    /// The measurement in words, or the reason why it was skipped.
    pub measured: String,
    pub verdict: Verdict,
}

/// Returns a finding, in the `Result` that each measuring function returns. `true` is a pass and `false` a failure.
pub fn measured(text: impl Display, verdict: impl Into<Verdict>) -> Result<Finding> {
    Ok(Finding { measured: text.to_string(), verdict: verdict.into() })
}

/// Returns the finding of a row that would have loaded a card on which someone else is working.
pub fn skipped_as_busy() -> Result<Finding> {
    measured("the card is busy with other work", Verdict::Skipped)
}

/// Copies the error of a set-up step that several rows depend on, so that each of them fails with the same cause.
pub fn copy_error<T>(step: Result<T, impl Display>) -> Result<T> {
    step.map_err(|error| anyhow!("{error:#}"))
}
