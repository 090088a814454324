//! Reads a Compose command line as Compose would, and runs Compose with it.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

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
/// These flags after one of those subcommands take the next word as their value, and that may be a service's name.
const FLAGS_WITH_SERVICES: [&str; 4] = ["--attach", "--no-attach", "--exit-code-from", "--scale"];
/// Compose looks for the first of these files, and then for the first override file beside it.
const PLUGINS_FILES: [[&str; 4]; 2] = [
    ["compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml"],
    [
        "compose.override.yml",
        "compose.override.yaml",
        "docker-compose.override.yml",
        "docker-compose.override.yaml",
    ],
];
/// The first version of Compose has another order.
const FIRST_VERSIONS_FILES: [[&str; 4]; 2] = [
    ["docker-compose.yml", "docker-compose.yaml", "compose.yml", "compose.yaml"],
    [
        "docker-compose.override.yml",
        "docker-compose.override.yaml",
        "compose.override.yml",
        "compose.override.yaml",
    ],
];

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
        let is_only_a_question = self.flags.iter().any(|flag| flag == "--dry-run")
            || self.rest.get(1).is_some_and(|word| word == "--help" || word == "--dry-run");
        !is_only_a_question && STARTING_SUBCOMMANDS.iter().any(|known| self.is_subcommand(known))
    }

    pub fn is_subcommand(&self, name: &str) -> bool {
        self.rest.first().is_some_and(|word| word == name)
    }

    pub fn has_flag(&self, flag: &str) -> bool {
        self.rest.iter().any(|word| word == flag)
    }

    /// Returns the words after the subcommand that may name a service to start.
    pub fn operands(&self) -> impl Iterator<Item = &str> {
        let pairs =
            self.rest.windows(2).filter(|pair| !FLAGS_WITH_SERVICES.iter().any(|flag| pair[0] == *flag));
        // `scale` takes words such as `web=2`.
        pairs.filter_map(|pair| pair[1].to_str()?.split('=').next())
    }

    /// Returns whether a profile is turned on.
    pub fn has_profile(&self, name: &str) -> bool {
        let mut profiles = self.values_of("--profile", "--profile");
        let listed = self.variable("COMPOSE_PROFILES", &self.project_directory().unwrap_or_default());
        profiles.extend(listed.iter().flat_map(|list| list.split(',')).map(|it| it.trim().to_owned()));
        profiles.iter().any(|profile| profile == name || profile == "*")
    }

    /// Names the files that Compose would find by itself. It stops looking for them once any file is named.
    pub fn name_default_files(&mut self) {
        if self.value_of("-f", "--file").is_some() {
            return;
        }
        let start = self.project_directory().or_else(|| env::current_dir().ok()).unwrap_or_default();
        let separator = self.variable("COMPOSE_PATH_SEPARATOR", &start).unwrap_or(":".into());
        let listed =
            self.variable("COMPOSE_FILE", &start).map(|it| it.split(&separator).map(PathBuf::from).collect());
        let files: Option<Vec<_>> = listed.or_else(|| {
            let version = self.ask(&["version", "--short"]).unwrap_or_default();
            let names = if version.starts_with("1.") { FIRST_VERSIONS_FILES } else { PLUGINS_FILES };
            start.ancestors().find_map(|dir| default_files_in(dir, names))
        });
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
    pub fn ask(&self, words: &[&str]) -> Result<String> {
        let output = self.without_subcommand().args(words).stdin(Stdio::null()).output();
        let output = output.context("cannot run `docker compose` or `docker-compose`")?;
        ensure!(output.status.success(), "Compose says: {}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn value_of(&self, short: &str, long: &str) -> Option<String> {
        self.values_of(short, long).into_iter().next()
    }

    /// Returns the values of a flag, in any of the forms `-f x`, `-fx`, `--file x` and `--file=x`.
    fn values_of(&self, short: &str, long: &str) -> Vec<String> {
        let words = Vec::from_iter(self.flags.iter().map(|word| word.to_string_lossy()));
        let prefixes = [format!("{long}="), format!("{short}="), short.to_owned()];
        let value = |(index, word): (usize, &str)| {
            if word == short || word == long {
                return words.get(index + 1).map(|value| value.to_string());
            }
            prefixes.iter().find_map(|prefix| word.strip_prefix(prefix)).map(str::to_owned)
        };
        words.iter().map(|word| &**word).enumerate().filter_map(value).collect()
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
    pub fn project_name(&self) -> String {
        let dir = self.project_directory().unwrap_or_default();
        let named =
            self.value_of("-p", "--project-name").or_else(|| self.variable("COMPOSE_PROJECT_NAME", &dir));
        let name =
            named.unwrap_or_else(|| dir.file_name().unwrap_or_default().to_string_lossy().into_owned());
        name.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '_', "")
    }
}

fn default_files_in(dir: &Path, names: [[&str; 4]; 2]) -> Option<Vec<PathBuf>> {
    let [main, overrides] =
        names.map(|names| names.map(|name| dir.join(name)).into_iter().find(|it| it.exists()));
    Some([main?].into_iter().chain(overrides).collect())
}
