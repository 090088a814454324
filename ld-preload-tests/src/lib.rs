//! Helpers for tests and benchmarks that run real programs under the release build of aliquot.
//!
//! A typical test makes a [`TestMachine`] with simulated cards, makes a [`Tenant`] on it, and starts a
//! [`Probe`] in that tenant. The probe is a CUDA program that carries out the test's commands. The test
//! then checks the result against the simulated card's own report, and never against the shim's.
//!
//! # Tests that depend on the clock
//!
//! The tests must pass while other work takes the processors. So they follow three rules:
//!
//! - Exact figures are checked in simulated time, in `share/tests/limiter`. Tests here check that the real
//!   shim is connected to that limiter.
//! - A test waits for a condition with [`eventually`]. It never sleeps in the hope that something has happened.
//! - A bound that a slow host could break leaves out the time for which Linux kept the program waiting for a
//!   processor. See [`ProgressClock`], [`within`] and [`CardTime`].

mod binaries;
mod card_time;
mod commands;
mod machine;
mod probe;
mod process;
mod progress;
mod route;
mod tenant;

use std::time::Duration;

pub use binaries::{compile, probe_program, release_binary, repository, tool};
pub use card_time::{CardTime, SHARE_MARGIN, assert_shares};
pub use commands::{assert_refused, failure_of, stdout_and_stalls_of, stdout_of, without_test_variables};
pub use machine::TestMachine;
pub use probe::{NOT_PERMITTED, OUT_OF_MEMORY, Probe};
pub use process::Process;
pub use progress::{ProgressClock, eventually, lock_timed_tests, within};
pub use route::Route;
pub use tenant::Tenant;

/// One mebibyte.
pub const MIB: u64 = 1 << 20;
/// `docs/guarantees.md` promises that a running process follows a changed policy within this time.
pub const RESIZE_DEADLINE: Duration = Duration::from_secs(2);
