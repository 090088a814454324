//! Opens the simulated machine that this process's environment names.

use std::sync::OnceLock;

use aliquot_simulator::Machine;

/// Returns the machine, or `None` if there is none. The first call opens it, and it is never closed.
pub fn machine() -> Option<&'static Machine> {
    static MACHINE: OnceLock<Option<Machine>> = OnceLock::new();
    MACHINE.get_or_init(|| Machine::of_this_process().ok()).as_ref()
}
