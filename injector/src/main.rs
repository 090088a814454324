//! The `aliquot` command: puts the library and a policy into a process or a container.

mod commands;
mod flags;
mod host;
mod output;
mod worker;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::commands::{advise, check, demo, docker, doctor, load, run, set, simulator, top, trace};
use crate::host::{embedded, exec};

/// As with `env` and `docker run`, so that it cannot be taken for the command's own status.
const OWN_FAILURE: u8 = 125;

const EXAMPLES: &str = "Examples:
  aliquot demo                                              with no GPU
  aliquot run --memory 4Gi --cores 30 -- python train.py    a program and its children
  aliquot top                                               who uses each card";

/// Share an NVIDIA card: hold each program or container to its part of the memory and the time.
#[derive(Parser)]
#[command(name = "aliquot", version, after_help = EXAMPLES)]
enum Command {
    /// Show two tenants sharing one simulated card. No GPU is needed.
    Demo,
    /// Hold a command and all its children to a share.
    #[command(after_help = "Example:\n  aliquot run --memory 4Gi --cores 30 -- python train.py")]
    Run(run::Options),
    /// Hold a Docker container to a share.
    #[command(after_help = "Example:\n  aliquot docker --memory 4Gi --cores 30 -- run --gpus all IMAGE")]
    Docker(docker::Options),
    /// Show who uses each card, live.
    #[command(after_help = "Examples:\n  aliquot top\n  aliquot top --json")]
    Top(top::Options),
    /// Change the share of a named run while it runs.
    #[command(after_help = "Example:\n  aliquot set trainer --memory 10Gi --cores 50")]
    Set(set::Options),
    /// Explain whether a limit is in force, and if not, why.
    #[command(
        after_help = "Examples:\n  aliquot run --memory 4Gi -- aliquot doctor\n  aliquot doctor --pid 4242"
    )]
    Doctor(doctor::Options),
    /// Sum up and plot what the limiter did, from the file that ALIQUOT_TRACE named.
    #[command(
        after_help = "Example:\n  ALIQUOT_TRACE=job.trace aliquot run --cores 30 -- python train.py\n  aliquot trace job.trace --plot job.svg"
    )]
    Trace(trace::Options),
    /// Work out the shares that would fit a cluster's workloads, from its Prometheus.
    #[command(after_help = "Example:\n  aliquot advise --prometheus http://localhost:9090")]
    Advise(advise::Options),
    /// Prove that the limits hold on a card, in about two minutes.
    #[command(
        after_help = "Examples:\n  aliquot check --card 1\n  aliquot check --simulate --only memory,view"
    )]
    Check(check::Options),
    /// Replay a real model's calls, as a stand-in for a trainer or a server.
    #[command(
        after_help = "Examples:\n  aliquot run --simulate --cores 30 -- aliquot load gpt_train\n  aliquot load llm_graph --rate 100 --seconds 10"
    )]
    Load(load::Options),
    /// Create, inspect or upset a machine with simulated cards.
    #[command(subcommand, after_help = "Example:\n  aliquot simulator create /tmp/gpus --cards 24Gi,80Gi")]
    Simulator(simulator::Command),
    /// Write the library and its preload list into a folder, as a pod's init container does.
    #[command(after_help = "Example:\n  aliquot install /opt/aliquot")]
    Install {
        /// The folder, which containers then mount at /usr/local/aliquot.
        dir: PathBuf,
        /// Copy this command there too, for `top` and `doctor` inside the containers
        #[arg(long)]
        with_command: bool,
    },
    /// Print the completions for a shell.
    #[command(after_help = "Example:\n  source <(aliquot completions bash)")]
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    Worker,
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Demo => demo::run(),
        Command::Run(options) => run::run(options),
        Command::Docker(options) => docker::run(options),
        Command::Simulator(command) => simulator::run(command),
        Command::Load(options) => load::run(options),
        Command::Top(options) => top::run(options),
        Command::Set(options) => set::run(options),
        Command::Trace(options) => trace::run(options),
        Command::Advise(options) => advise::run(options),
        Command::Install { dir, with_command } => embedded::write_shim(&dir)
            .and_then(|()| if with_command { embedded::write_command(&dir) } else { Ok(()) }),
        Command::Doctor(options) => return exit_status(doctor::run(options)),
        Command::Completions { shell } => print_completions(shell),
        Command::Worker => worker::serve(),
        Command::Check(options) => return exit_status(check::run(options)),
    };
    exit_status(outcome.map(|()| true))
}

fn exit_status(has_passed: anyhow::Result<bool>) -> ExitCode {
    let error = match has_passed {
        Ok(has_passed) => return u8::from(!has_passed).into(),
        Err(error) => error,
    };
    // A reader such as `head` has had all that it wanted.
    if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        eprintln!("aliquot: {error:#}");
    }
    error.downcast_ref::<exec::NotStarted>().map_or(OWN_FAILURE, exec::NotStarted::exit_status).into()
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    // The generator would panic at a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "aliquot", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
