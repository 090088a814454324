//! `aliquot simulator`, and the machine behind `--simulate`.

mod cdi;
mod timing;

use std::io::Write;
use std::path::PathBuf;

use aliquot_share::Memory;
use aliquot_simulator::{CardReport, Condition, DIR_VARIABLE, Error, Machine, Settings, Xid};
use anyhow::{Result, bail, ensure};

use crate::host::embedded;
use crate::host::files;
use crate::host::home::Home;

/// Where a container gets the simulated driver. Debian's loader searches the first, and Red Hat's the second.
pub const SYSTEM_LIBRARY_DIRS: [&str; 2] = ["/usr/lib", "/usr/lib64"];

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a machine in a folder, with its two driver libraries in DIR/lib.
    Create(Box<Create>),
    /// Show what each process really holds and uses, from the card's side.
    Status {
        /// The machine's folder [default: the one that --simulate uses]
        dir: Option<PathBuf>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Change what NVML says of a card, also to processes that are running.
    Set {
        #[command(flatten)]
        card: WhichCard,
        /// The card's new state
        #[arg(long, ignore_case = true)]
        state: State,
    },
    /// Report a driver error on a card to the processes that listen for them.
    Xid {
        #[command(flatten)]
        card: WhichCard,
        /// NVIDIA's number for the error, such as 79
        #[arg(long)]
        code: u64,
    },
}

#[derive(clap::Args)]
pub struct WhichCard {
    /// The machine's folder [default: the one that --simulate uses]
    dir: Option<PathBuf>,
    /// The card's index in the machine
    #[arg(long, value_name = "N")]
    card: usize,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum State {
    Healthy,
    Lost,
    Mig,
}

impl From<State> for Condition {
    fn from(state: State) -> Self {
        match state {
            State::Healthy => Self::Healthy,
            State::Lost => Self::Lost,
            State::Mig => Self::Mig,
        }
    }
}

#[derive(clap::Args)]
pub struct Create {
    /// The machine's folder
    dir: PathBuf,
    /// The size of each card [default: 16Gi]
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',', value_parser = mib)]
    cards: Option<Vec<u64>>,
    /// The model of each card, or one for all. "Simulated " goes before it [default: GPU]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    models: Vec<String>,
    /// Write a CDI spec, with which a container runtime can hand out the cards
    #[arg(long, value_name = "FILE")]
    cdi_spec: Option<PathBuf>,
    /// Succeed if the machine exists with the same settings, and renew its libraries
    #[arg(long)]
    reuse: bool,
    /// Make each card a MIG instance, as a container that has been given one sees it
    #[arg(long)]
    mig: bool,
    /// List processes as the clients of an MPS server
    #[arg(long)]
    mps: bool,
    /// What the driver keeps of each card [default: 128Mi]
    #[arg(long, value_name = "SIZE", value_parser = mib)]
    reserved: Option<u64>,
    /// What each context takes [default: 300Mi]
    #[arg(long, value_name = "SIZE", value_parser = mib)]
    context: Option<u64>,
    /// How long a context takes to create
    #[arg(long, value_name = "MS", default_value_t = 0)]
    context_ms: u64,
    /// Leave managed memory out of NVML's figure for a process, as real cards do
    #[arg(long)]
    managed_unlisted: bool,
    /// Move malloc's memory to the card when it is prefetched or touched there
    #[arg(long)]
    hmm: bool,
    /// Add imported memory to NVML's figure for a process
    #[arg(long)]
    imports_listed: bool,
    /// The unit in which memory is handed out [default: 2Mi]
    #[arg(long, value_name = "SIZE", value_parser = mib)]
    page: Option<u64>,
    /// Multiprocessors on each card
    #[arg(long, value_name = "COUNT", default_value_t = Settings::default().multiprocessors)]
    multiprocessors: u32,
    /// Have cuGetProcAddress answer for cuMemAlloc with an address that is not exported
    #[arg(long)]
    indirect_look_ups: bool,
    /// Exported functions that answer "not supported"
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = export)]
    unsupported: Vec<String>,
    #[command(flatten)]
    timing: timing::Options,
}

fn mib(text: &str) -> Result<u64> {
    match text.parse() {
        Ok(Memory::Size(size)) => Ok(size.mib()),
        _ => bail!("{text:?} is not a size; write one such as \"16Gi\" or \"300Mi\""),
    }
}

fn export(name: &str) -> Result<String> {
    let mut exports = embedded::SIMULATED_DRIVER.iter().flat_map(|(_, library)| embedded::exports(library));
    ensure!(exports.any(|export| export == name), "the simulator has no function {name:?}");
    Ok(name.to_owned())
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Create(options) => create(*options),
        Command::Status { dir, json } => status(&open(dir)?, json),
        Command::Set { card: WhichCard { dir, card }, state } => {
            Ok(open(dir)?.set_condition(card, state.into())?)
        }
        Command::Xid { card: WhichCard { dir, card }, code } => Ok(open(dir)?.raise(Xid { card, code })?),
    }
}

fn open(dir: Option<PathBuf>) -> Result<Machine> {
    Ok(Machine::open(&chosen_machine(&Home::open()?, dir)?)?)
}

/// The folder of the machine that a flag or the environment names, or else of the user's own.
pub fn chosen_machine(home: &Home, named: Option<PathBuf>) -> Result<PathBuf> {
    if let Some(dir) =
        named.or_else(|| std::env::var_os(DIR_VARIABLE).filter(|dir| !dir.is_empty()).map(Into::into))
    {
        return match Machine::open(&dir) {
            Err(missing @ Error::Missing(_)) => bail!("{missing}; make one with `aliquot simulator create`"),
            opened => Ok(opened.map(|_| std::path::absolute(dir))??),
        };
    }
    let dir = home.simulated_machine()?;
    match Machine::create(&dir, &Settings::default()) {
        Err(Error::Exists(_)) => Machine::open(&dir),
        created => created,
    }?;
    Ok(dir)
}

fn create(options: Create) -> Result<()> {
    let default = options.timing.settings();
    let settings = Settings {
        cards_mib: options.cards.unwrap_or(default.cards_mib),
        reserved_mib: options.reserved.unwrap_or(default.reserved_mib),
        context_mib: options.context.unwrap_or(default.context_mib),
        context_ms: options.context_ms,
        managed_unlisted: options.managed_unlisted,
        hmm: options.hmm,
        imports_listed: options.imports_listed,
        multiprocessors: options.multiprocessors,
        page_mib: options.page.unwrap_or(default.page_mib),
        indirect_look_ups: options.indirect_look_ups,
        unsupported: options.unsupported,
        models: options.models.iter().map(|model| model.trim().to_owned()).collect(),
        mig: options.mig,
        mps: options.mps,
        ..default
    };
    files::make_dir(&options.dir, files::READABLE_BY_ALL)?;
    match Machine::create(&options.dir, &settings) {
        Err(Error::Exists(dir)) if options.reuse => ensure!(
            Machine::open(&dir)?.settings().were_made_as(&settings),
            "the simulated machine in {} has other settings; delete the folder to start again",
            dir.display()
        ),
        created => drop(created?),
    }
    embedded::write_simulated_driver(&options.dir.join("lib"))?;
    options.cdi_spec.map_or(Ok(()), |spec| cdi::write(&spec, &options.dir, settings.cards_mib.len()))
}

fn status(machine: &Machine, json: bool) -> Result<()> {
    let cards = 0..machine.settings().cards_mib.len();
    let reports: Vec<CardReport> = cards.map(|card| machine.session().report(card)).collect();
    let mut out = std::io::stdout().lock();
    if json {
        return Ok(writeln!(out, "{}", serde_json::to_string_pretty(&reports)?)?);
    }
    for (index, card) in reports.iter().enumerate() {
        let (used, total) = (card.used_bytes >> 20, card.total_bytes >> 20);
        writeln!(out, "Simulated card {index} ({}): {used} of {total} MiB in use", card.uuid)?;
        for process in &card.processes {
            let pid = process.pid.map_or("hidden".into(), |pid| pid.to_string());
            let (held, busy) = (process.memory_bytes >> 20, process.busy_ns as f64 / 1e9);
            writeln!(out, "  PID {pid}: {held} MiB, {busy:.2} s on the card")?;
        }
    }
    Ok(())
}
