//! A child process that runs in the background while a test exchanges lines with it.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};

use tempfile::NamedTempFile;

use crate::commands::stdout_of;
use crate::progress::{HANG_TIMEOUT, eventually, thread_dirs};

/// A running program. It is killed when dropped.
pub struct Process {
    child: Child,
    stdout_lines: Receiver<String>,
    stderr: NamedTempFile,
}

impl Process {
    /// Starts a command, and captures its output.
    pub fn start(command: &mut Command) -> Self {
        let stderr = NamedTempFile::new().unwrap();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr.reopen().unwrap());
        let mut child = command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        // A thread does the reading, so that `read_line` can time out.
        let (sender, stdout_lines) = mpsc::channel();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        std::thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { child, stdout_lines, stderr }
    }

    /// Returns the PID of the command that was started.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Writes a line to its standard input.
    pub fn write_line(&mut self, line: &str) {
        // The write fails if the process has died. `read_line` then reports that, with its standard error.
        let _ = writeln!(self.child.stdin.as_ref().unwrap(), "{line}");
    }

    /// Waits for the next line of its standard output.
    #[track_caller]
    pub fn read_line(&mut self) -> String {
        match self.stdout_lines.recv_timeout(HANG_TIMEOUT) {
            Ok(line) => line,
            Err(error) => panic!("process {} gave no answer ({error}): {}", self.pid(), self.stderr()),
        }
    }

    /// Returns all that it has written to its standard error.
    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    /// Returns how many threads it has.
    pub fn thread_count(&self) -> usize {
        thread_dirs(self.pid()).count()
    }

    /// Sends it a signal, such as `"CONT"`.
    pub fn signal(&self, name: &str) {
        stdout_of(Command::new("sh").args(["-c", &format!("kill -{name} {}", self.pid())]));
    }

    /// Returns whether a signal has stopped all its threads.
    pub fn is_stopped(&self) -> bool {
        thread_dirs(self.pid())
            .filter_map(|thread| fs::read_to_string(thread.join("status")).ok())
            .all(|status| status.contains("State:\tT"))
    }

    /// Waits for it to end by itself.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        eventually("the process has ended", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
