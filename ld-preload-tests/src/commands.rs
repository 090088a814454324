//! Runs a command to its end, and checks that it succeeded or failed as the test expects.

use std::process::{Command, Output, Stdio};
use std::time::Duration;

use crate::progress::{POLL_INTERVAL, ProgressClock};

/// Runs a command that must succeed, and returns its standard output.
#[track_caller]
pub fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    successful_stdout(command, output)
}

/// Runs a command that must succeed. Returns its standard output, and the time for which it and its children were
/// stalled. A test needs that to judge the timings that the command reports.
#[track_caller]
pub fn stdout_and_stalls_of(command: &mut Command) -> (String, Duration) {
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let child = command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let mut clock = ProgressClock::start(&[child.id()]);
    let waiter = std::thread::spawn(|| child.wait_with_output().unwrap());
    // The kernel's totals vanish with the process, so keep reading them while it runs.
    while !waiter.is_finished() {
        clock.stalled();
        std::thread::sleep(POLL_INTERVAL);
    }
    (successful_stdout(command, waiter.join().unwrap()), clock.stalled())
}

#[track_caller]
fn successful_stdout(command: &Command, output: Output) -> String {
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
    assert!(output.status.success(), "{command:?} ended with {}:\n{stdout}{stderr}", output.status);
    stdout
}

/// Runs a command that must fail, and returns its exit status and its standard error.
#[track_caller]
pub fn failure_of(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(!output.status.success(), "{command:?} succeeded");
    (output.status.code().unwrap_or(-1), String::from_utf8_lossy(&output.stderr).into_owned())
}

/// Runs a command that must fail with a message that contains `cause`.
#[track_caller]
pub fn assert_refused(command: &mut Command, cause: &str) {
    let (_, message) = failure_of(command);
    assert!(message.contains(cause), "{cause:?} is not in the message: {message}");
}

/// Removes the variables that Cargo sets for a test from a command that runs Cargo. Build scripts watch those
/// variables, and would otherwise run again.
pub fn without_test_variables(command: &mut Command) -> &mut Command {
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}
