//! `aliquot completions` prints a shell's completion script, which `clap_complete` generates from the flags.

use std::io::{self, Write};

use anyhow::Result;

#[derive(clap::Args)]
pub struct Options {
    /// The shell that will read the script
    shell: clap_complete::Shell,
}

/// Prints the script for `command_line`, which describes all of aliquot's subcommands and flags.
pub fn run(options: Options, mut command_line: clap::Command) -> Result<()> {
    // The generator panics if a write fails, so it writes to memory and not to a pipe that may close.
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut command_line, "aliquot", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
