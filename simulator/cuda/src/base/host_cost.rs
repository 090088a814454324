//! The processor time that driver calls cost the calling thread, as measured on a host with an H200.

use aliquot_simulator::{Nanos, now, wait_until};

use crate::base::machine::machine;

/// A launch of a kernel or a graph, or an asynchronous copy, takes this long.
pub const LAUNCH: Nanos = 4400;
/// Recording an event with timing takes this long.
pub const TIMED_RECORD: Nanos = 1800;
/// Recording an event without timing takes this long.
pub const UNTIMED_RECORD: Nanos = 500;
/// Querying an event, or the time between two events, takes this long.
pub const QUERY: Nanos = 500;

/// Keeps the calling thread busy for `cost`, unless the machine's settings turn these costs off.
///
/// Call it with no lock held, because a real driver lets threads launch in parallel.
pub fn spend(cost: Nanos) {
    if machine().is_some_and(|machine| machine.settings().host_costs) {
        wait_until(now() + cost);
    }
}
