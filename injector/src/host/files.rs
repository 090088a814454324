//! Creates files and folders that other processes and users may be reading at the same time.
//!
//! Each one is prepared under a temporary name and then renamed, so that nobody sees it half written or with the
//! wrong permissions. The permissions do not depend on the umask.

use std::fs::{self, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{CWD, RenameFlags, renameat_with};

/// The mode of a folder or a program that every user may read, and only its owner may change.
pub const READABLE_BY_ALL: u32 = 0o755;
/// On a file, the sticky bit tells cleaners of temporary folders such as `systemd-tmpfiles` to leave it alone.
const KEEP: u32 = 0o1000;
/// No record or setting of aliquot's comes near this size.
const MAX_SMALL_FILE_BYTES: u64 = 1 << 20;
/// No real folder of aliquot's has this many entries. The bound keeps another user's folder from stalling a reader.
const MAX_ENTRIES: usize = 10_000;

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
    if read_at_most(&path, contents.len() as u64).is_ok_and(|present| present == contents) {
        return Ok(());
    }
    make_dir(dir, READABLE_BY_ALL)?;
    let replace = || -> io::Result<()> {
        let mut temporary = tempfile::NamedTempFile::new_in(dir)?;
        temporary.write_all(contents)?;
        temporary.as_file().set_permissions(Permissions::from_mode(mode | KEEP))?;
        temporary.persist(&path)?;
        Ok(())
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

/// Reads a small file that another user may have put in place.
pub fn read_small(path: &Path) -> io::Result<Vec<u8>> {
    read_at_most(path, MAX_SMALL_FILE_BYTES)
}

/// Does what [`read_small`] does, with another limit on the size.
pub fn read_at_most(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    // These flags keep a named pipe or a terminal in the file's place from blocking the reader.
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.len() > limit {
        return Err(io::Error::other(format!("it is not a plain file of up to {limit} bytes")));
    }
    let mut contents = Vec::new();
    file.take(limit).read_to_end(&mut contents)?;
    Ok(contents)
}

/// Returns the paths in a folder, or none if it cannot be read.
pub fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().take(MAX_ENTRIES).map(|entry| entry.path())
}
