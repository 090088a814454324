//! The library on the node. Each version has a folder named after its content, which is never rewritten.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use aliquot_share::locations::{LIBRARY_FILE, PRELOAD_FILE};
use anyhow::{Context, Result, ensure};

use crate::files::{self, READABLE_BY_ALL};

pub fn dir(state_dir: &Path, version: &str) -> PathBuf {
    state_dir.join("library").join(version)
}

/// Installs the library of the `aliquot` command beside the agent, and returns its version.
pub fn install(state_dir: &Path) -> Result<String> {
    let (draft, command) = (dir(state_dir, "draft"), std::env::current_exe()?.with_file_name("aliquot"));
    files::remove(&draft)?;
    files::make_dir(&draft, READABLE_BY_ALL)?;
    let status = Command::new(&command).arg("install").arg(&draft).status();
    let status =
        status.with_context(|| format!("cannot run {}, which has the library", command.display()))?;
    ensure!(status.success(), "{} could not write the library", command.display());

    let mut digest = ring::digest::Context::new(&ring::digest::SHA256);
    for path in [LIBRARY_FILE, PRELOAD_FILE].map(|name| draft.join(name)) {
        digest.update(&fs::read(&path)?);
        File::open(path)?.sync_all()?;
    }
    let version = String::from_iter(digest.finish().as_ref()[..8].iter().map(|byte| format!("{byte:02x}")));
    if dir(state_dir, &version).exists() {
        files::remove(&draft)?;
    } else {
        fs::rename(&draft, dir(state_dir, &version)).context("cannot put the library in its place")?;
    }
    Ok(version)
}

pub fn remove_all_but(state_dir: &Path, in_use: &[&str]) {
    for version in files::names_in(&dir(state_dir, "")).iter().filter(|it| !in_use.contains(&it.as_str())) {
        // It gives up its name first, so that a half-removed one is never taken for whole.
        let draft = dir(state_dir, "draft");
        let removed = fs::rename(dir(state_dir, version), &draft)
            .map_err(Into::into)
            .and_then(|()| files::remove(&draft));
        removed.unwrap_or_else(|error| log::warn!("cannot remove the library {version}: {error:#}"));
    }
}
