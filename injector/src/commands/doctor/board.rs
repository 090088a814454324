//! Checks that a process has the board which its floor, its burst and its priority need.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use aliquot_share::effective::{ProcessEnv, Qos, Sources};
use aliquot_share::locations::{BOARD_DIR, BOARD_VARIABLE};

use super::finding::Finding;
use crate::host::board::SHARED_BOARD;
use crate::host::process::Process;

/// Returns a note if the process has no board that it can use, or one that other users' tenants do not use.
pub fn check(process: Process, env: &ProcessEnv, sources: &Sources) -> Option<Finding> {
    let mut lost = Vec::new();
    lost.extend(sources.booked_cores(None).map(|_| "its cores are a ceiling and not a floor"));
    lost.extend((sources.requested_qos() != Qos::default()).then_some("burst and priority have no effect"));
    let Some(board) = env.shared_board() else {
        let text =
            format!("there is no {BOARD_DIR} and {BOARD_VARIABLE} is not set, so {}", lost.join(", and "));
        return (!lost.is_empty()).then(|| Finding::note("board", text));
    };
    lost.push("it cannot yield to its neighbours' floors");
    if let Some(fault) = fault_of(&env.resolve(&board), process) {
        return Some(Finding::note(
            "board",
            format!("{} {fault}, so {}", board.display(), lost.join(", and ")),
        ));
    }
    let is_simulated = env.variable(aliquot_simulator::DIR_VARIABLE).is_some();
    let is_shared = is_simulated || [BOARD_DIR, SHARED_BOARD].iter().any(|shared| board == Path::new(shared));
    let text = format!("floors, burst and priority hold only among the tenants that use {}", board.display());
    (!is_shared).then(|| Finding::note("board", text))
}

/// Returns the rest of a sentence that says why the process cannot write on the board.
fn fault_of(board: &Path, process: Process) -> Option<&'static str> {
    // A folder that was removed after it was mounted has no links left.
    let Some(dir) = board.metadata().ok().filter(|dir| dir.is_dir() && dir.nlink() > 0) else {
        return Some("does not exist");
    };
    let user = process.proc_dir().metadata().ok()?;
    let may_write = match user.uid() {
        0 => true,
        owner if owner == dir.uid() => dir.mode() & libc::S_IWUSR != 0,
        _ if user.gid() == dir.gid() => dir.mode() & libc::S_IWGRP != 0,
        _ => dir.mode() & libc::S_IWOTH != 0,
    };
    let mount = rustix::fs::statvfs(board).ok()?;
    if !may_write || mount.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY) {
        return Some("is not writable");
    }
    (mount.f_blocks > 0 && mount.f_bavail == 0).then_some("is full")
}
