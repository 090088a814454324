//! Writing files so that a kill or a power cut at any point leaves the old contents or the new.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};

pub const PRIVATE: u32 = 0o700;
pub const READABLE_BY_ALL: u32 = 0o755;
/// Anyone may add a file, and only its owner can remove it.
pub const OPEN_TO_ALL: u32 = 0o1777;

/// Creates a folder and its parents, and gives the folder `mode` whatever the umask.
pub fn make_dir(dir: &Path, mode: u32) -> Result<()> {
    (fs::create_dir_all(dir).and_then(|()| fs::set_permissions(dir, Permissions::from_mode(mode))))
        .with_context(|| format!("cannot create {}", dir.display()))
}

/// Gives a file these contents, unless it has them. One caller at a time: the draft has a fixed name, so
/// that killed agents leave no pile of them.
pub fn put(path: &Path, contents: &[u8]) -> Result<()> {
    if fs::read(path).is_ok_and(|present| present == contents) {
        return Ok(());
    }
    let write = || -> io::Result<()> {
        let draft = path.with_extension("draft");
        let mut file = File::create(&draft)?;
        file.write_all(contents)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.sync_all()?;
        fs::rename(draft, path)?;
        path.parent().map_or(Ok(()), |dir| File::open(dir)?.sync_all())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Removes a file or a whole folder, if it is there. Links inside are not followed.
pub fn remove(path: &Path) -> Result<()> {
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// The names in a folder, sorted. A missing folder has none.
pub fn names_in(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()));
    names.sort();
    names
}
