//! The flags that `run` and `docker` have in common.

use std::ffi::OsString;
use std::path::PathBuf;

use aliquot_share::{Cores, Memory, Priority, Share, Switch};

#[derive(clap::Args)]
pub struct ShareOptions {
    /// Memory on each card, as a size (4Gi) or a part of the card (25%) [default: no limit]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    memory: Option<Memory>,

    /// Percent of each card's time (30) [default: no limit]
    #[arg(long, value_name = "PERCENT", allow_hyphen_values = true)]
    cores: Option<Cores>,

    /// Make --cores a floor, and take the time that others leave idle
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(requires = "cores", hide_possible_values = true)]
    burst: Option<Switch>,

    /// Tenants of low priority yield while one of high priority has work
    #[arg(long, value_name = "high|low")]
    priority: Option<Priority>,

    /// Use a simulated 16Gi card that all your runs share, or the simulated machine in DIR
    #[arg(long, value_name = "DIR", require_equals = true)]
    pub simulate: Option<Option<PathBuf>>,
}

impl ShareOptions {
    /// `--burst true` would run the program `true`, and say nothing.
    pub fn refuse_detached_burst_value(&self, command: &[OsString]) -> anyhow::Result<()> {
        let follows_flag = word_before(command).is_some_and(|word| word == "--burst");
        let word = command[0].to_string_lossy();
        anyhow::ensure!(
            !follows_flag || word.parse::<Switch>().is_err(),
            "write --burst={word}, with an equals sign"
        );
        Ok(())
    }

    /// The share, if any part of one was given. `command` is what follows the flags.
    pub fn share(&self, command: &[OsString]) -> Option<Share> {
        let (burst, priority) = (self.burst == Some(Switch(true)), self.priority.unwrap_or_default());
        let share = Some(Share { memory: self.memory, cores: self.cores, burst, priority })
            .filter(|share| *share != Share::default());
        // A flag that comes after the command is the command's. With a `--` before it, that was meant.
        let is_separated = word_before(command).is_some_and(|word| word == "--");
        let is_late =
            |flag: &str| command.iter().any(|word| word.to_string_lossy().split('=').next() == Some(flag));
        for (flag, is_given) in [
            ("--memory", self.memory.is_some()),
            ("--cores", self.cores.is_some()),
            ("--burst", self.burst.is_some()),
            ("--priority", self.priority.is_some()),
        ] {
            if !is_given && !is_separated && is_late(flag) {
                eprintln!("aliquot: {flag} comes after {:?}, so it sets no share; put it first", command[0]);
            }
        }
        if share.is_none() && self.simulate.is_none() {
            eprintln!("aliquot: with no --memory or --cores, nothing is limited");
        }
        share
    }
}

fn word_before(command: &[OsString]) -> Option<OsString> {
    std::env::args_os().rev().nth(command.len())
}
