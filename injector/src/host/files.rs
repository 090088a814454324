//! Writing files that other processes and users may be reading.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{CWD, RenameFlags, renameat_with};

pub const READABLE_BY_ALL: u32 = 0o755;

/// Creates a folder and its parents. What it creates has `mode`, whatever the umask.
pub fn make_dir(dir: &Path, mode: u32) -> Result<()> {
    if dir.is_dir() || dir.as_os_str().is_empty() {
        return Ok(());
    }
    dir.parent().map_or(Ok(()), |parent| make_dir(parent, READABLE_BY_ALL))?;
    match create_whole(dir, mode) {
        Err(_) if dir.is_dir() => Ok(()),
        created => created,
    }
    .with_context(|| format!("cannot create {}", dir.display()))
}

/// The folder has its mode before it has its name, or another user who raced to make it would be shut out.
fn create_whole(dir: &Path, mode: u32) -> io::Result<()> {
    let dir = std::path::absolute(dir)?;
    let mut draft = tempfile::tempdir_in(dir.parent().unwrap_or(&dir))?;
    fs::set_permissions(draft.path(), Permissions::from_mode(mode))?;
    if renameat_with(CWD, draft.path(), CWD, &dir, RenameFlags::NOREPLACE).is_ok() {
        draft.disable_cleanup(true);
        return Ok(());
    }
    // Not every file system can rename without replacing.
    fs::create_dir(&dir).and_then(|()| fs::set_permissions(&dir, Permissions::from_mode(mode)))
}

/// Gives `dir/name` these contents in one step. A process that has the old file mapped keeps it.
pub fn put(dir: &Path, name: impl AsRef<Path>, contents: &[u8]) -> Result<()> {
    put_with_mode(dir, name, contents, 0o644)
}

pub fn put_with_mode(dir: &Path, name: impl AsRef<Path>, contents: &[u8], mode: u32) -> Result<()> {
    let path = dir.join(name);
    if fs::read(&path).is_ok_and(|present| present == contents) {
        return Ok(());
    }
    make_dir(dir, READABLE_BY_ALL)?;
    let write = || -> io::Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(dir)?;
        draft.write_all(contents)?;
        draft.as_file().set_permissions(Permissions::from_mode(mode))?;
        draft.persist(&path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
