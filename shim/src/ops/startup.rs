//! Starts the shim on the first hooked call: sets up the log, finds the limits and opens the ledger.

use aliquot_share::ledger::Ledger;

use super::truncation;
use crate::base::lock::Once;
use crate::base::logging;
use crate::base::outcome::{Outcome, Stop, unenforceable};
use crate::state::limits::Limits;
use crate::state::tenant::Tenant;

/// Returns the tenant, and starts up first if need be. In a process that has no share it returns [`Stop::Bypass`],
/// so `tenant()?` passes the call straight to the driver.
#[inline(always)]
pub fn tenant() -> Outcome<&'static Tenant> {
    Tenant::startup_result().unwrap_or_else(start).as_ref().map_err(|stop| *stop)
}

/// Returns whether the process has a share, even if that share cannot be enforced.
pub fn has_share() -> bool {
    !matches!(tenant(), Err(Stop::Bypass))
}

#[cold]
fn start() -> &'static Outcome<Tenant> {
    static PROCESS_SET_UP: Once = Once::new();
    PROCESS_SET_UP.call_once(|| {
        logging::start();
        // SAFETY: the handler only uses atomics and `close`, and the library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(Tenant::reset_after_fork)) };
    });
    Tenant::install(load())
}

fn load() -> Outcome<Tenant> {
    let limits = Limits::find().map_err(unenforceable)?.ok_or(Stop::Bypass)?;
    truncation::install_handler();
    let ledger = Ledger::open(&limits.ledger).map_err(unenforceable)?.tracking_forks();
    Ok(Tenant::new(limits, ledger))
}
