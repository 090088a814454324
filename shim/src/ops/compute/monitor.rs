//! The monitor thread, which runs the limiter's periodic tick. It reads timings, the board and NVML, so that launches
//! seldom have to. It ends when the process goes idle, and the next launch starts it again.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use aliquot_share::limiter::tuning::{RECENT, TICK};
use aliquot_share::time::Nanos;

use super::host::{ProcessHost, flush};
use crate::base::lock::Once;
use crate::base::{clock, epoch, thread};
use crate::state::tenant::Tenant;

/// Records that a launch is asking the limiter, and starts the thread if it is not running.
pub fn note_launch(tenant: &'static Tenant, now: Nanos) {
    let monitor = &tenant.monitor;
    monitor.last_activity.store(now, Relaxed);
    if !monitor.is_running.load(Relaxed) && !monitor.is_running.swap(true, SeqCst) {
        start(tenant);
    }
}

fn start(tenant: &'static Tenant) {
    static EXIT_HANDLER: Once = Once::new();
    set_may_owe_time(tenant, true);
    // SAFETY: the library is never unloaded.
    EXIT_HANDLER.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    if let Err(error) = thread::spawn(move || run(tenant)) {
        log::warn!(
            "cannot start a thread ({error}), so the cores share is enforced from kernel timings alone"
        );
    }
}

fn run(tenant: &Tenant) {
    let monitor = &tenant.monitor;
    let (mut sleep, mut has_work) = (0, true);
    while has_work || clock::now() < monitor.last_activity.load(Relaxed) + RECENT {
        clock::sleep(sleep);
        (sleep, has_work) = thread::work(|| tick(tenant));
    }
    monitor.is_running.store(false, SeqCst);
    // With no budget left, the next launch asks the limiter, and so starts the thread again.
    epoch::recall_budgets();
}

/// Runs one tick on every card. Returns how long to sleep, and whether any limiter still has work to do.
fn tick(tenant: &Tenant) -> (Nanos, bool) {
    let sleep = ProcessHost::active(tenant).map(|host| host.card_limiter.limiter.tick(&host)).min();
    ProcessHost::all(tenant).for_each(|host| host.card_limiter.write_counters_and_trace());
    (sleep.unwrap_or(TICK), ProcessHost::active(tenant).any(|host| host.card_limiter.limiter.has_work()))
}

/// Charges for the last launches and leaves the board. Exit handlers run in reverse order, and this one is registered
/// after the driver starts, so the driver still works here.
extern "C" fn at_exit() {
    thread::pause();
    // A forked child inherits this handler, even if it never uses a card.
    let Some(tenant) = Tenant::loaded().filter(|tenant| tenant.cards.in_use().next().is_some()) else {
        return;
    };
    for context in tenant.contexts.alive_at_exit() {
        flush(tenant, &context);
    }
    for record in ProcessHost::all(tenant).filter_map(|host| host.card_limiter.neighbours.own_record) {
        record.remove();
    }
    set_may_owe_time(tenant, false);
}

/// Tells the ledger whether this process may have been charged for kernels that have not run yet. If it is killed
/// meanwhile, those kernels never run, so the tenant's debt is cancelled.
fn set_may_owe_time(tenant: &'static Tenant, may_owe_time: bool) {
    if let Ok(member) = tenant.member() {
        member.set_may_owe_time(may_owe_time);
    }
}
