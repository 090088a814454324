//! Starts the shim in two steps. When it is loaded, it notes what the program could later take away. On the first
//! hooked call, it finds the limits and opens the ledger.

use aliquot_share::ledger::Ledger;

use super::truncation;
use crate::base::lock::Once;
use crate::base::outcome::{Outcome, Stop, unenforceable};
use crate::base::shield::Shield;
use crate::base::{clock, epoch, logging};
use crate::state::limits::{self, Limits};
use crate::state::tenant::Tenant;

/// The loader runs this in every program, before `main`.
#[used]
#[cfg_attr(not(test), unsafe(link_section = ".init_array"))]
static ON_LOAD: extern "C" fn() = set_up;

/// Prepares the process, without opening a file. Another library's constructor may call a hook before the loader has
/// come to the shim's, so [`start`] calls this too.
extern "C" fn set_up() {
    static SET_UP: Once = Once::new();
    SET_UP.call_once(|| {
        let _shield = Shield::raise();
        logging::install();
        limits::remember_sources();
        // SAFETY: the handler only uses atomics, `fstat` and `close`, and the library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(Tenant::reset_after_fork)) };
    });
}

/// Returns the tenant, and starts up first if need be. In a process that has no share it returns [`Stop::Bypass`],
/// so `tenant()?` passes the call straight to the driver.
#[inline(always)]
pub fn tenant() -> Outcome<&'static Tenant> {
    match Tenant::startup_result() {
        Some(tenant) => tenant.as_ref().ok_or(Stop::Bypass),
        None => start(),
    }
}

/// Returns whether the process has a share, even if that share cannot be enforced.
pub fn has_share() -> bool {
    !matches!(tenant(), Err(Stop::Bypass))
}

/// A failure is not remembered, because its cause may pass, as a shortage of descriptors does. The next call tries again.
#[cold]
#[inline(never)]
fn start() -> Outcome<&'static Tenant> {
    let _shield = Shield::raise();
    set_up();
    logging::start();
    // A child of `clone` has run no fork handler, and its thread still has the parent's caches.
    epoch::invalidate_caches();
    let parts = Limits::find().map_err(unenforceable)?.map(open_ledger).transpose()?;
    Tenant::install(parts).as_ref().ok_or(Stop::Bypass)
}

fn open_ledger(limits: Limits) -> Outcome<(Limits, Ledger)> {
    truncation::install_handler();
    let ledger = Ledger::open(&limits.ledger).map_err(unenforceable)?.tracking_forks();
    clock::follow_host();
    Ok((limits, ledger))
}
