//! Makes the board, the folder through which a node's tenants see each other's activity. Floors, burst and priority
//! need it. `modes::dra` mounts it into every tenant, and reports it if it cannot be used.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::StatVfsMountFlags;

use crate::files::{self, WRITABLE_BY_ALL};
use crate::options::Options;

/// Returns the board's folder on the host, or `None` if the operator has turned the board off.
pub fn dir(options: &Options) -> Option<PathBuf> {
    (!options.no_board).then(|| options.run_dir.join("board"))
}

/// Creates the board if it is missing, and opens it to all users again if its mode has been changed.
pub fn provide(dir: &Path) -> Result<()> {
    // A needless change of mode would make every shim that watches the folder list it again.
    if fs::metadata(dir).is_ok_and(|found| found.is_dir() && found.mode() & 0o7777 == WRITABLE_BY_ALL) {
        return Ok(());
    }
    files::make_dir(dir, WRITABLE_BY_ALL)
}

/// Provides the board, and fails with the reason if a user without privileges could not add a record to it.
pub fn check(dir: &Path) -> Result<()> {
    provide(dir)?;
    let name = dir.display();
    let usage = rustix::fs::statvfs(dir).with_context(|| format!("cannot examine {name}"))?;
    ensure!(!usage.f_flag.contains(StatVfsMountFlags::RDONLY), "{name} is on a read-only file system");
    // A total of zero means that the file system sets no limit.
    let has_room = (usage.f_blocks == 0 || usage.f_bavail > 0) && (usage.f_files == 0 || usage.f_favail > 0);
    ensure!(has_room, "{name} is on a full file system");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_board_that_was_closed_to_other_users_is_opened_again() {
        let dir = tempfile::tempdir().unwrap();
        files::make_dir(dir.path(), files::PRIVATE).unwrap();
        check(dir.path()).unwrap();
        assert_eq!(fs::metadata(dir.path()).unwrap().mode() & 0o7777, WRITABLE_BY_ALL);
    }
}
