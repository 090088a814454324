//! What a check found, as a table or as JSON.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Instant;

use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Area {
    Memory,
    View,
    Compute,
    Burst,
    Priority,
    Overhead,
    Driver,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Pass,
    Fail,
    /// A fact about the driver that the shim copes with either way.
    Note,
    /// It could not be measured here, and `measured` says why.
    Skipped,
}

impl From<bool> for Verdict {
    fn from(holds: bool) -> Self {
        if holds { Self::Pass } else { Self::Fail }
    }
}

#[derive(Serialize)]
pub struct Finding {
    pub measured: String,
    pub verdict: Verdict,
}

pub fn found(measured: impl Display, verdict: impl Into<Verdict>) -> anyhow::Result<Finding> {
    Ok(Finding { measured: measured.to_string(), verdict: verdict.into() })
}

pub fn skipped_as_busy() -> anyhow::Result<Finding> {
    found("the card is busy with other work", Verdict::Skipped)
}

/// Lets several rows rest on one step: if it failed, each fails with its cause.
pub fn again<T>(step: Result<T, impl Display>) -> anyhow::Result<T> {
    step.map_err(|error| anyhow::anyhow!("{error:#}"))
}

#[derive(Serialize)]
struct Row {
    area: Area,
    name: String,
    asked: String,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Serialize)]
pub struct Subject {
    pub aliquot: &'static str,
    pub card: String,
    pub uuid: String,
    pub driver: String,
    pub simulated: bool,
    pub without_limits: bool,
    /// On the whole machine.
    pub cards: u32,
}

/// The table is printed as it grows, because a check takes a while. JSON is printed at the end.
#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    subject: Subject,
    passed: bool,
    skipped: usize,
    rows: Vec<Row>,
    #[serde(skip)]
    began: Instant,
    #[serde(skip)]
    as_json: bool,
    #[serde(skip)]
    pub area: Area,
}

impl Report {
    pub fn begin(subject: Subject, as_json: bool) -> io::Result<Self> {
        if !as_json {
            let Subject { card, uuid, driver, cards, .. } = &subject;
            writeln!(io::stdout(), "{card} ({uuid}), driver {driver}")?;
            for (applies, remark) in [
                (subject.simulated, "This card is SIMULATED: the figures say nothing of real hardware."),
                (subject.without_limits, "The limits are switched off, so their rows should fail."),
                (*cards > 1, "The machine has more cards. Choose another with --card."),
            ] {
                if applies {
                    writeln!(io::stdout(), "{remark}")?;
                }
            }
            writeln!(io::stdout())?;
            print_line(["verdict", "check", "asked for", "measured"])?;
        }
        Ok(Self {
            subject,
            passed: false,
            skipped: 0,
            rows: Vec::new(),
            began: Instant::now(),
            as_json,
            area: Area::Memory,
        })
    }

    /// A measurement that went wrong is a failure, with its cause in place of a figure.
    pub fn add(
        &mut self,
        name: impl Display,
        asked: impl Display,
        outcome: anyhow::Result<Finding>,
    ) -> io::Result<()> {
        let finding = outcome
            .unwrap_or_else(|error| Finding { measured: format!("{error:#}"), verdict: Verdict::Fail });
        let row = Row { area: self.area, name: name.to_string(), asked: asked.to_string(), finding };

        if !self.as_json {
            let verdict =
                if row.finding.verdict == Verdict::Fail { "FAIL".into() } else { word(row.finding.verdict) };
            print_line([
                &verdict,
                &format!("{}: {}", word(row.area), row.name),
                &row.asked,
                &row.finding.measured,
            ])?;
        }
        self.rows.push(row);
        Ok(())
    }

    /// Says whether something passed and nothing failed.
    pub fn finish(mut self) -> anyhow::Result<bool> {
        let count = |verdict| self.rows.iter().filter(|row| row.finding.verdict == verdict).count();
        let [passed, failed, skipped] = [Verdict::Pass, Verdict::Fail, Verdict::Skipped].map(count);
        (self.passed, self.skipped) = (passed > 0 && failed == 0, skipped);
        let seconds = self.began.elapsed().as_secs();
        let text = match self.as_json {
            true => serde_json::to_string_pretty(&self)?,
            false => {
                format!("\nIn {seconds} s, {passed} passed, {failed} failed and {skipped} were skipped.")
            }
        };
        writeln!(io::stdout(), "{text}")?;
        Ok(self.passed)
    }
}

fn word(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}

fn print_line([verdict, name, asked, measured]: [&str; 4]) -> io::Result<()> {
    writeln!(io::stdout(), "{verdict:<8} {name:<42} {asked:<20} {measured}")
}
