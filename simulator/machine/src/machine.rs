//! Creates and opens the folder that is a simulated machine.
//!
//! `aliquot simulator create` makes the folder. The two simulated libraries, the `aliquot` command and the tests
//! each open it as a [`Machine`], and then reach the cards through a [`Session`].

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::clock::{self, Nanos};
use crate::error::Error;
use crate::session::Session;
use crate::settings::Settings;
use crate::state_file::StateFile;

/// This environment variable tells the libraries where the machine's folder is.
pub const DIR_VARIABLE: &str = "SIMULATED_GPU_DIR";
/// The libraries look here when [`DIR_VARIABLE`] is not set. Containers have the folder mounted here.
pub const DEFAULT_DIR: &str = "/run/simulated-gpu";
/// If this folder exists, a process sees only the cards that have a file in it, named after the card's index.
pub const DEVICES_DIR: &str = "/dev/simulated-gpu";

const SETTINGS_FILE: &str = "settings.json";

/// Holds an open machine: its settings, and the state that it shares with other processes.
pub struct Machine {
    settings: Settings,
    visible_cards: Vec<usize>,
    pub(crate) dir: PathBuf,
    state_file: StateFile,
}

impl Machine {
    /// Creates a machine in `dir`. Every user who can reach that folder can use the machine.
    pub fn create(dir: &Path, settings: &Settings) -> Result<Self, Error> {
        settings.validate()?;
        let write_settings = || {
            fs::create_dir_all(dir)?;
            let mut temporary = tempfile::NamedTempFile::new_in(dir)?;
            writeln!(temporary, "{}", settings.to_json()?)?;
            temporary.as_file().set_permissions(Permissions::from_mode(0o644))?;
            temporary.persist_noclobber(dir.join(SETTINGS_FILE)).map_err(|failure| failure.error)
        };
        match write_settings() {
            Ok(_) => Self::open(dir),
            Err(_) if dir.join(SETTINGS_FILE).exists() => Err(Error::Exists(dir.to_owned())),
            Err(error) => Err(Error::File(dir.to_owned(), error)),
        }
    }

    /// Opens the machine in `dir`.
    pub fn open(dir: &Path) -> Result<Self, Error> {
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => Error::Missing(dir.to_owned()),
            _ => Error::File(dir.to_owned(), error),
        };
        let text = fs::read(dir.join(SETTINGS_FILE)).map_err(failed)?;
        let settings: Settings = serde_json::from_slice(&text).map_err(|error| failed(error.into()))?;
        settings.validate()?;
        let devices = Path::new(DEVICES_DIR);
        let is_visible = |card: &usize| !devices.is_dir() || devices.join(card.to_string()).exists();
        let visible_cards = (0..settings.cards_mib.len()).filter(is_visible).collect();
        Ok(Self {
            settings,
            visible_cards,
            dir: std::path::absolute(dir).map_err(failed)?,
            state_file: StateFile::open(dir).map_err(failed)?,
        })
    }

    /// Opens the machine that [`DIR_VARIABLE`] names, or else the one in [`DEFAULT_DIR`].
    pub fn of_this_process() -> Result<Self, Error> {
        Self::open(Path::new(&std::env::var_os(DIR_VARIABLE).unwrap_or(DEFAULT_DIR.into())))
    }

    /// Returns the settings that the machine was created with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Returns the indices of the cards that this process can see. [`DEVICES_DIR`] limits them in a container.
    pub fn visible_cards(&self) -> &[usize] {
        &self.visible_cards
    }

    /// Locks the machine, and simulates its cards up to the present moment.
    pub fn session(&self) -> Session<'_> {
        self.session_with_clock(clock::now)
    }

    /// Starts a session at the time that `clock` gives, so that unit tests can run in simulated time.
    pub(crate) fn session_with_clock(&self, clock: impl FnOnce() -> Nanos) -> Session<'_> {
        Session::begin(&self.settings, &self.state_file, clock)
    }
}
