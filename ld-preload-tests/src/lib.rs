//! What the tests stand on: the release build, simulated machines, and a CUDA program to drive.

mod built;
mod probe;
mod rig;

use std::process::Command;
use std::time::{Duration, Instant};

pub use built::{compile, probe_program, release_binary, repository, tool, without_test_variables};
pub use probe::{Probe, Route};
pub use rig::{Rig, Tenant, assert_shares, wall_clock_turn};

/// One mebibyte.
pub const MIB: u64 = 1 << 20;
/// `CUDA_ERROR_OUT_OF_MEMORY`.
pub const OUT_OF_MEMORY: u64 = 2;
/// `CUDA_ERROR_NOT_PERMITTED`.
pub const NOT_PERMITTED: u64 = 800;

/// Runs a command that must succeed, and returns its output.
#[track_caller]
pub fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
    assert!(output.status.success(), "{command:?} ended with {}:\n{stdout}{stderr}", output.status);
    stdout
}

/// Runs a command that must fail, and returns its exit status and what it complained of.
#[track_caller]
pub fn failure_of(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(!output.status.success(), "{command:?} succeeded");
    (output.status.code().unwrap_or(-1), String::from_utf8_lossy(&output.stderr).into_owned())
}

/// Runs a command that must fail, and name `cause`.
#[track_caller]
pub fn assert_refused(command: &mut Command, cause: &str) {
    let (_, message) = failure_of(command);
    assert!(message.contains(cause), "{message}");
}

/// Waits until something is so. Only a failure takes long.
#[track_caller]
pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let began = Instant::now();
    while !is_so() {
        assert!(began.elapsed() < Duration::from_secs(15), "it never became so that {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
