//! Turns this process into another command.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, io};

#[derive(Debug)]
pub struct NotStarted(OsString, io::Error);

impl NotStarted {
    /// What a shell would exit with.
    pub fn exit_status(&self) -> u8 {
        if self.1.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
    }
}

impl fmt::Display for NotStarted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot run {:?}: {}", self.0, self.1)
    }
}

impl std::error::Error for NotStarted {}

static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Runs before Rust's start-up code, which overwrites the caller's choice for this signal.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: ignoring a signal is always sound, and Rust is about to do the same.
        let before = unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        SIGPIPE_WAS_IGNORED.store(before == libc::SIG_IGN, Ordering::Relaxed);
    }
    note
};

/// Returns only if the command cannot be started.
pub fn become_command(mut command: Command) -> anyhow::Error {
    if SIGPIPE_WAS_IGNORED.load(Ordering::Relaxed) {
        // SAFETY: the closure only makes one system call.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGPIPE, libc::SIG_IGN);
                Ok(())
            })
        };
    }
    let error = command.exec();
    NotStarted(command.get_program().to_owned(), error).into()
}
