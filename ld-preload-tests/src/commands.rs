//! Runs a command to its end, and checks that it succeeded or failed as the test expects.

use std::process::Command;

/// Runs a command that must succeed, and returns its standard output.
#[track_caller]
pub fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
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
