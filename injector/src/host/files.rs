//! Creates files and folders that other processes and users may be reading at the same time.
//!
//! Each one is prepared under a temporary name and then renamed, so that nobody sees it half written or with the
//! wrong permissions. The permissions do not depend on the umask.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{CWD, RenameFlags, renameat_with};

/// The mode of a folder or a program that every user may read, and only its owner may change.
pub const READABLE_BY_ALL: u32 = 0o755;

/// Creates a folder with `mode`, unless it exists. Missing parents are created readable by all.
pub fn make_dir(dir: &Path, mode: u32) -> Result<()> {
    if dir.is_dir() || dir.as_os_str().is_empty() {
        return Ok(());
    }
    if let Some(parent) = dir.parent() {
        make_dir(parent, READABLE_BY_ALL)?;
    }
    match create_dir_atomically(dir, mode) {
        // Another process has created it in the meantime.
        Err(_) if dir.is_dir() => Ok(()),
        created => created.with_context(|| format!("cannot create {}", dir.display())),
    }
}

/// Gives a new folder its mode before its name. Otherwise another user who needs the folder at the same moment
/// could find it there and be denied access.
fn create_dir_atomically(dir: &Path, mode: u32) -> io::Result<()> {
    let dir = std::path::absolute(dir)?;
    let mut temporary = tempfile::tempdir_in(dir.parent().unwrap_or(&dir))?;
    fs::set_permissions(temporary.path(), Permissions::from_mode(mode))?;
    if renameat_with(CWD, temporary.path(), CWD, &dir, RenameFlags::NOREPLACE).is_ok() {
        temporary.disable_cleanup(true);
        return Ok(());
    }
    // Some file systems do not support `NOREPLACE`, so fall back to two steps.
    fs::create_dir(&dir)?;
    fs::set_permissions(&dir, Permissions::from_mode(mode))
}

/// Atomically replaces `dir/name` with a file that all users can read, unless it has these contents already.
/// A process that has mapped the old file keeps the old contents.
pub fn write(dir: &Path, name: impl AsRef<Path>, contents: &[u8]) -> Result<()> {
    write_with_mode(dir, name, contents, 0o644)
}

/// Does what [`write()`] does, and gives the file `mode`.
pub fn write_with_mode(dir: &Path, name: impl AsRef<Path>, contents: &[u8], mode: u32) -> Result<()> {
    let path = dir.join(name);
    if fs::read(&path).is_ok_and(|present| present == contents) {
        return Ok(());
    }
    make_dir(dir, READABLE_BY_ALL)?;
    let replace = || -> io::Result<()> {
        let mut temporary = tempfile::NamedTempFile::new_in(dir)?;
        temporary.write_all(contents)?;
        temporary.as_file().set_permissions(Permissions::from_mode(mode))?;
        temporary.persist(&path)?;
        Ok(())
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}
