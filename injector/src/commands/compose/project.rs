//! Reads a Compose command line, and asks Compose what services it describes. Compose itself resolves the files, so
//! variables, `extends` and further files mean what they always do.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::host::identity;

/// These flags before the subcommand take the next word as their value.
const FLAGS_WITH_VALUES: [&str; 15] = [
    "-f",
    "--file",
    "-p",
    "--project-name",
    "--project-directory",
    "--env-file",
    "--profile",
    "--ansi",
    "--parallel",
    "--progress",
    "-c",
    "--context",
    "-H",
    "--host",
    "--log-level",
];
const STARTING_SUBCOMMANDS: [&str; 7] = ["up", "run", "create", "start", "restart", "scale", "watch"];
/// Compose looks for these in this order, in the current folder and then in each of its parents.
const DEFAULT_FILES: [&str; 4] = ["compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml"];

/// Holds the arguments for Compose.
pub struct CommandLine {
    /// Whether Compose is a plugin of `docker`. Otherwise it is the program `docker-compose`.
    is_plugin: bool,
    flags: Vec<OsString>,
    /// The subcommand, and all that follows it.
    rest: Vec<OsString>,
}

impl CommandLine {
    pub fn read(words: &[OsString]) -> Self {
        let mut count = 0;
        while let Some(flag) = words.get(count).filter(|word| word.to_string_lossy().starts_with('-')) {
            count += if FLAGS_WITH_VALUES.iter().any(|known| flag == known) { 2 } else { 1 };
        }
        let (flags, rest) = words.split_at(count.min(words.len()));
        let plugin = Command::new("docker").args(["compose", "version"]).output();
        Self {
            is_plugin: plugin.is_ok_and(|it| it.status.success()),
            flags: flags.to_vec(),
            rest: rest.to_vec(),
        }
    }

    pub fn starts_containers(&self) -> bool {
        self.rest.first().is_some_and(|word| STARTING_SUBCOMMANDS.iter().any(|known| word == known))
    }

    /// Names the files that Compose would find by itself. It stops looking for them once any file is named.
    pub fn name_default_files(&mut self) {
        if self.value_of("-f", "--file").is_some() {
            return;
        }
        let start = self.project_directory().or_else(|| env::current_dir().ok()).unwrap_or_default();
        let listed = self.variable("COMPOSE_FILE", &start).map(|list| env::split_paths(&list).collect());
        let files: Option<Vec<_>> = listed.or_else(|| start.ancestors().find_map(default_files_in));
        files.into_iter().flatten().for_each(|file| self.add_file(file));
    }

    pub fn add_file(&mut self, file: PathBuf) {
        self.flags.extend(["--file".into(), file.into()]);
    }

    /// Returns the whole command.
    pub fn command(&self) -> Command {
        let mut command = self.without_subcommand();
        command.args(&self.rest);
        command
    }

    fn without_subcommand(&self) -> Command {
        let mut command = Command::new(if self.is_plugin { "docker" } else { "docker-compose" });
        command.args(self.is_plugin.then_some("compose")).args(&self.flags);
        command
    }

    /// Runs Compose with the user's flags and then `words`, and returns what it prints.
    fn ask(&self, words: &[&str]) -> Result<String> {
        let output = self.without_subcommand().args(words).stdin(Stdio::null()).output();
        let output = output.context("cannot run `docker compose` or `docker-compose`")?;
        ensure!(output.status.success(), "Compose says: {}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// Returns the first value of a flag, in any of the forms `-f x`, `-fx`, `--file x` and `--file=x`.
    fn value_of(&self, short: &str, long: &str) -> Option<String> {
        let words = Vec::from_iter(self.flags.iter().map(|word| word.to_string_lossy()));
        words.iter().enumerate().find_map(|(index, word)| {
            if word == short || word == long {
                return words.get(index + 1).map(|value| value.to_string());
            }
            let prefixes = [format!("{long}="), format!("{short}="), short.to_owned()];
            prefixes.iter().find_map(|prefix| word.strip_prefix(prefix)).map(str::to_owned)
        })
    }

    fn project_directory(&self) -> Option<PathBuf> {
        let first_file =
            || Some(std::path::absolute(self.value_of("-f", "--file")?).ok()?.parent()?.to_owned());
        let named = self.value_of("--project-directory", "--project-directory").map(PathBuf::from);
        named.or_else(first_file)?.canonicalize().ok()
    }

    /// Returns one of Compose's variables, from the environment or else from the project's `.env` file.
    fn variable(&self, name: &str, dir: &Path) -> Option<String> {
        let file = self.value_of("--env-file", "--env-file").map_or_else(|| dir.join(".env"), PathBuf::from);
        let from_file =
            || Some(dotenvy::from_path_iter(file).ok()?.flatten().find(|(key, _)| key == name)?.1);
        env::var(name).ok().or_else(from_file).filter(|value| !value.is_empty())
    }

    /// Returns the project's name as the first version of Compose chooses it. Later versions state the name.
    fn project_name(&self) -> String {
        let dir = self.project_directory().unwrap_or_default();
        let named =
            self.value_of("-p", "--project-name").or_else(|| self.variable("COMPOSE_PROJECT_NAME", &dir));
        let name =
            named.unwrap_or_else(|| dir.file_name().unwrap_or_default().to_string_lossy().into_owned());
        name.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '_', "")
    }
}

fn default_files_in(dir: &Path) -> Option<Vec<PathBuf>> {
    let first_of =
        |names: [String; 4]| names.into_iter().map(|name| dir.join(name)).find(|path| path.exists());
    let overrides = first_of(DEFAULT_FILES.map(|name| name.replace('.', ".override.")));
    Some([first_of(DEFAULT_FILES.map(String::from))?].into_iter().chain(overrides).collect())
}

/// Holds what aliquot needs to know of a Compose project.
pub struct Project {
    pub name: String,
    /// All the services, whatever their profiles.
    pub services: BTreeMap<String, Service>,
    /// The services that the command line starts.
    pub starting: BTreeSet<String>,
}

#[derive(Deserialize)]
struct Config {
    name: Option<String>,
    #[serde(default)]
    services: BTreeMap<String, Service>,
}

/// Holds a service as `compose config` prints it.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Service {
    pub labels: BTreeMap<String, String>,
    depends_on: BTreeMap<String, IgnoredAny>,
    runtime: Option<String>,
    gpus: Value,
    deploy: Value,
}

impl Project {
    pub fn read(line: &CommandLine) -> Result<Self> {
        // A service that is named on the command line starts even if its profile is off, so all profiles are read.
        let profiles = line.ask(&["config", "--profiles"])?;
        let words = Vec::from_iter(profiles.lines().flat_map(|name| ["--profile", name]).chain(["config"]));
        let config: Config = serde_saphyr::from_str(&line.ask(&words)?)
            .map_err(|error| anyhow!("cannot read the output of `compose config`: {error}"))?;

        // `scale` takes words such as `web=2`.
        let named = line.rest[1..].iter().filter_map(|word| word.to_str()?.split('=').next());
        let mut pending =
            Vec::from_iter(named.filter(|word| config.services.contains_key(*word)).map(String::from));
        if pending.is_empty() || line.rest.iter().any(|word| word == "--scale") {
            pending.extend(line.ask(&["config", "--services"])?.lines().map(String::from));
        }
        let mut starting = BTreeSet::new();
        while let Some(name) = pending.pop() {
            if let Some(service) = config.services.get(&name).filter(|_| starting.insert(name.clone())) {
                pending.extend(service.depends_on.keys().cloned());
            }
        }
        Ok(Self {
            name: config.name.unwrap_or_else(|| line.project_name()),
            services: config.services,
            starting,
        })
    }
}

impl Service {
    pub fn asks_for_a_card(&self) -> bool {
        self.runtime.as_deref() == Some("nvidia") || !self.gpus.is_null() || self.devices().next().is_some()
    }

    /// Returns the cards that the service names, or none if it names no particular ones.
    pub fn cards(&self) -> Vec<String> {
        let ids = self.devices().filter_map(|device| device["device_ids"].as_array()).flatten();
        ids.filter_map(Value::as_str).flat_map(identity::parse_card_list).collect()
    }

    fn devices(&self) -> impl Iterator<Item = &Value> {
        let reserved = &self.deploy["resources"]["reservations"]["devices"];
        [reserved, &self.gpus].into_iter().filter_map(Value::as_array).flatten()
    }
}
