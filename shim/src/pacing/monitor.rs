//! A thread that reads timings, notices and NVML's samples, so that launches need not. It ends when
//! the process idles.

use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use aliquot_share::Priority;
use aliquot_share::ledger::MAX_CARDS;
use aliquot_share::pacing::{MILLISECOND, Nanos};

use super::samples::Watch;
use super::{LONG_WAIT, collect_all, paces};
use crate::clock::{self, Every};
use crate::launch::lease;
use crate::tenant::{Tenant, loaded_tenant};
use crate::thread;

const TICK: Nanos = 20 * MILLISECOND;
/// While others stand back for work that may outlast its price.
const URGENT_TICK: Nanos = 2 * MILLISECOND;
/// Long enough for the last of the slowest samples.
const IDLE_AFTER: Nanos = 1200 * MILLISECOND;
/// A lease is counted in prices, and would last long if its kernels had grown.
const LONGEST_LEASE: Nanos = 100 * MILLISECOND;

pub struct Monitor {
    is_running: AtomicBool,
    last_activity: AtomicU64,
    pub(super) burying: Every,
}

impl Default for Monitor {
    fn default() -> Self {
        Self { is_running: false.into(), last_activity: 0.into(), burying: Every::new(LONG_WAIT) }
    }
}

impl Monitor {
    /// Says whether the process had been idle.
    pub fn note_launch(&'static self, tenant: &'static Tenant, now: Nanos) -> bool {
        self.last_activity.store(now, Relaxed);
        let was_idle = !self.is_running.load(Relaxed) && !self.is_running.swap(true, SeqCst);
        if was_idle {
            tenant.member().into_iter().for_each(|member| member.set_may_owe_time(true));
            static EXIT_HANDLER: Once = Once::new();
            // SAFETY: the library is never unloaded.
            EXIT_HANDLER.call_once(|| _ = unsafe { libc::atexit(at_exit) });
            if let Err(error) = thread::spawn(move || self.run(tenant)) {
                log::warn!(
                    "cannot start a thread ({error}), so the cores share rests on kernel timings alone"
                );
            }
        }
        was_idle
    }

    fn run(&self, tenant: &'static Tenant) {
        let mut watches: [Watch; MAX_CARDS] = Default::default();
        let (ticking, recalling) = (Every::new(TICK), Every::new(LONGEST_LEASE));
        let mut is_timing = true;
        while is_timing || clock::now() < self.last_activity.load(Relaxed) + IDLE_AFTER {
            let is_urgent =
                paces(tenant).any(|(_, pace)| pace.neighbours.manner().priority == Priority::High);
            clock::sleep(if is_urgent { URGENT_TICK } else { TICK });
            thread::undisturbed(|| {
                collect_all(tenant);
                is_timing = paces(tenant).any(|(_, pace)| pace.pacer.lock().is_timing());
                if ticking.is_due(clock::now()) && tick(tenant, &mut watches) {
                    self.last_activity.fetch_max(clock::now(), Relaxed);
                }
            });
            if recalling.is_due(clock::now()) {
                lease::recall();
            }
        }
        self.is_running.store(false, SeqCst);
        lease::recall();
    }
}

/// Says whether the driver has seen the process busy.
fn tick(tenant: &'static Tenant, watches: &mut [Watch]) -> bool {
    let mut is_busy = false;
    for (card, pace) in paces(tenant) {
        pace.look_round(tenant, card, clock::now());
        pace.learn(false);
        is_busy |= watches[card.id.index()].poll(tenant, card, pace).is_some();
        pace.count_busy();
    }
    is_busy
}

/// It was registered after the driver started, so it runs before the driver ends.
extern "C" fn at_exit() {
    thread::hold();
    if let Some(tenant) = loaded_tenant().filter(|tenant| tenant.cards_in_use().next().is_some()) {
        tenant.contexts.surely_alive().iter().for_each(|context| super::pay_up(tenant, context));
        paces(tenant).filter_map(|(_, pace)| pace.neighbours.posted).for_each(|posted| posted.take_down());
        tenant.member().into_iter().for_each(|member| member.set_may_owe_time(false));
    }
}
