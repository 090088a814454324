//! Replaces this process with another program, as `run` and `docker` do, and edits that program's search paths.
//!
//! The program must not be able to tell that aliquot came between it and its caller, so it also inherits the
//! caller's choice of whether to ignore `SIGPIPE`, which Rust would otherwise reset.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, io};

/// Reports that a program could not be started.
#[derive(Debug, thiserror::Error)]
#[error("cannot run {program:?}: {cause}")]
pub struct NotStarted {
    program: OsString,
    cause: io::Error,
}

impl NotStarted {
    /// Returns the status that a shell would exit with: 127 if the program was not found, and otherwise 126.
    pub fn exit_status(&self) -> u8 {
        if self.cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
    }
}

static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Records whether the caller ignores `SIGPIPE`. The loader runs it before Rust's start-up code, which ignores
/// that signal in every program.
#[used]
#[unsafe(link_section = ".init_array")]
static RECORD_SIGPIPE: extern "C" fn() = {
    extern "C" fn record() {
        // SAFETY: ignoring a signal is always sound, and Rust is about to do the same.
        let before = unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        SIGPIPE_WAS_IGNORED.store(before == libc::SIG_IGN, Ordering::Relaxed);
    }
    record
};

/// Executes `command` in place of this process. It returns only if the command cannot be started.
pub fn replace_this_process(mut command: Command) -> anyhow::Error {
    if SIGPIPE_WAS_IGNORED.load(Ordering::Relaxed) {
        // SAFETY: the closure only makes one system call.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGPIPE, libc::SIG_IGN);
                Ok(())
            })
        };
    }
    let cause = command.exec();
    NotStarted { program: command.get_program().to_owned(), cause }.into()
}

/// Gives `command` this process's value of a colon-separated `variable`, with `path` at the front.
pub fn prepend_path(command: &mut Command, variable: &str, path: &Path) {
    let inherited = env::var_os(variable).unwrap_or_default();
    command.env(variable, join_lists(path.as_os_str(), &inherited));
}

/// Gives `command` this process's value of a colon-separated `variable`, with `path` at the end.
pub fn append_path(command: &mut Command, variable: &str, path: &Path) {
    let inherited = env::var_os(variable).unwrap_or_default();
    command.env(variable, join_lists(&inherited, path.as_os_str()));
}

/// Joins two colon-separated lists. It adds no empty entry, which the loader would take for the current folder.
fn join_lists(first: &OsStr, second: &OsStr) -> OsString {
    let lists: Vec<&OsStr> = [first, second].into_iter().filter(|list| !list.is_empty()).collect();
    lists.join(OsStr::new(":"))
}
