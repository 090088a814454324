//! Chooses the board of a run or a container, and says at the start if a floor, a burst or a priority cannot be kept.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use aliquot_share::locations::BOARD_VARIABLE;
use anyhow::{Context, Result, ensure};
use rustix::fs::{Access, access};

use super::files;
use super::home::{Home, OPEN_TO_ALL};
use super::user::User;
use crate::output;

/// All users' runs and containers share this board, so that they can take turns on the real cards.
pub const SHARED_BOARD: &str = "/dev/shm/aliquot-board";

/// Returns the board for a run: the one that the user's environment names, or else the one that all users share. If
/// that cannot be used, it returns one that only this user's runs share. Caps and ceilings hold even with no board.
pub fn for_run(home: &Home, simulated_machine: Option<&Path>) -> Result<PathBuf> {
    if let Some(dir) = named() {
        return Ok(dir.unwrap_or_else(|unusable| unusable));
    }
    open_shared(simulated_machine).or_else(|error| {
        output::warn(format!("floors, burst and priority will hold only among your own runs: {error:#}"));
        home.private_board_dir()
    })
}

/// Returns the board for a container. A container keeps its mounts for life, so it gets the shared board even while
/// that needs repair.
pub fn for_container(simulated_machine: Option<&Path>) -> Option<PathBuf> {
    if let Some(dir) = named() {
        return dir.ok();
    }
    if let Err(error) = open_shared(simulated_machine) {
        output::warn(format!("the container may have no floor, burst or priority: {error:#}"));
    }
    Some(shared_path(simulated_machine)).filter(|dir| dir.symlink_metadata().is_ok_and(|it| it.is_dir()))
}

/// Returns the board that the user's environment names, if any. If it cannot be used, it is returned as the error.
fn named() -> Option<Result<PathBuf, PathBuf>> {
    // The path is absolute, so that it also holds for children in other folders.
    let dir = std::path::absolute(std::env::var_os(BOARD_VARIABLE)?).ok()?;
    let Err(error) = open_named(&dir) else { return Some(Ok(dir)) };
    output::warn(format!(
        "this tenant cannot see other tenants, so it has no floor, burst or priority: {error:#}"
    ));
    Some(Err(dir))
}

fn shared_path(simulated_machine: Option<&Path>) -> PathBuf {
    simulated_machine.map_or(SHARED_BOARD.into(), |machine| machine.join("board"))
}

fn open_named(dir: &Path) -> Result<()> {
    files::make_dir(dir, OPEN_TO_ALL)?;
    access(dir, Access::READ_OK | Access::WRITE_OK | Access::EXEC_OK)
        .with_context(|| format!("cannot use the board {}", dir.display()))
}

/// Returns the board that all users share, which is created if need be. A simulated machine has its own.
pub fn open_shared(simulated_machine: Option<&Path>) -> Result<PathBuf> {
    let dir = shared_path(simulated_machine);
    if User::current().is_root() {
        // This removes only a file or a link that somebody has put in the board's place.
        let _ = fs::remove_file(&dir);
        let _ = take_over(&dir);
    }
    files::make_dir(&dir, OPEN_TO_ALL)?;
    ensure!(
        fs::symlink_metadata(&dir).is_ok_and(|it| it.is_dir() && it.mode() & 0o7777 == OPEN_TO_ALL),
        "the board {} is not open to all users; root can repair it with `aliquot doctor`",
        dir.display()
    );
    Ok(dir)
}

/// Makes the board root's, and open to all. Its owner could otherwise delete other users' records.
fn take_over(dir: &Path) -> std::io::Result<()> {
    let dir = fs::File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(dir)?;
    let metadata = dir.metadata()?;
    if metadata.uid() != 0 || metadata.mode() & 0o7777 != OPEN_TO_ALL {
        std::os::unix::fs::fchown(&dir, Some(0), Some(0))?;
        dir.set_permissions(Permissions::from_mode(OPEN_TO_ALL))?;
    }
    Ok(())
}
