//! The compute share. The arithmetic is in `aliquot_share::pacing`. Here are the clock, the events,
//! the board and the thread.

mod monitor;
mod neighbours;
mod samples;
mod timer;

use aliquot_share::Uuid;
use aliquot_share::counters::CardCounters;
use aliquot_share::ledger::CardId;
use aliquot_share::pacing::{Launch, Lease, MILLISECOND, Nanos, Pacer, Terms};
pub use monitor::Monitor;
use neighbours::Neighbours;
use parking_lot::Mutex;
pub use timer::Timer;

use crate::card::Card;
use crate::clock::{self, Every};
use crate::context::Context;
use crate::driver::cuda::{self, Stream};
use crate::hooks::Outcome;
use crate::launch::lease;
use crate::limits::Grant;
use crate::tenant::Tenant;

/// A launch that has waited this long looks for a sibling that was killed in debt.
const LONG_WAIT: Nanos = 100 * MILLISECOND;

/// Launches that are expected to take about as long as each other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Kernel { function: usize, grid: [u32; 3], block: [u32; 3] },
    Graph(usize),
}

impl aliquot_share::pacing::Kind for Kind {
    fn family(self) -> Self {
        match self {
            Self::Kernel { function, .. } => Self::Kernel { function, grid: [0; 3], block: [0; 3] },
            graph => graph,
        }
    }
}

/// The pacing of one process on one card.
pub struct Pace {
    /// Never held across a call to the driver.
    pacer: Mutex<Pacer<'static, Kind>>,
    neighbours: Neighbours,
    looking_round: Every,
    counters: &'static CardCounters,
}

fn terms(tenant: &'static Tenant, card: CardId, grant: &Grant, neighbours: &Neighbours) -> Terms<'static> {
    Terms {
        allowances: grant.cores.iter().map(|&cores| tenant.ledger.allowance(card, cores)).collect(),
        may_burst: grant.manner.burst && neighbours.posted.is_some(),
        priority: grant.manner.priority,
        notice: neighbours.notice,
    }
}

impl Pace {
    pub fn new(
        tenant: &'static Tenant,
        card: CardId,
        uuid: Uuid,
        grant: &Grant,
        counters: &'static CardCounters,
    ) -> Self {
        let neighbours = Neighbours::new(tenant.limits.board.as_deref(), uuid, grant.manner);
        counters.add_busy(0);
        Self {
            pacer: Mutex::new(Pacer::new(terms(tenant, card, grant, &neighbours), fastrand::u64(..))),
            neighbours,
            looking_round: Every::new(30 * MILLISECOND),
            counters,
        }
    }

    /// Goes on under other limits, with the prices that it has learned.
    pub fn follow(&self, tenant: &'static Tenant, card: CardId, grant: &Grant) {
        self.neighbours.set_manner(grant.manner);
        self.pacer.lock().set_terms(terms(tenant, card, grant, &self.neighbours));
    }

    /// Where its notice is mapped, if it is.
    pub fn addresses(&self) -> Option<std::ops::Range<usize>> {
        self.neighbours.posted.map(|posted| posted.addresses())
    }

    /// Charges for launches that were made on a lease.
    pub fn report(&self, cost: Nanos) {
        self.pacer.lock().report(clock::now(), cost);
    }

    fn count_busy(&self) {
        self.counters.add_busy(self.pacer.lock().take_busy());
    }

    /// Finds the neighbours again, unless that has just been done.
    fn look_round(&self, tenant: &'static Tenant, card: &Card, now: Nanos) {
        if self.looking_round.is_due(now) {
            let own_pid = tenant.member().ok().and_then(|member| member.driver_pid());
            self.neighbours.refresh(now, own_pid, card.nvml);
            self.pacer.lock().is_watched = self.neighbours.any_may_burst();
        }
    }

    /// Takes in the timings that have finished in these contexts.
    fn collect<'a>(&self, tenant: &Tenant, contexts: impl Iterator<Item = &'a Context>) {
        let asked = clock::now();
        let collect = || Vec::from_iter(contexts.flat_map(|context| context.timer.collect()));
        let Some(finished) = tenant.captures.unless_open(collect) else { return };
        let mut pacer = self.pacer.lock();
        for (timing, ran) in finished {
            match ran {
                Some((began, ended)) => pacer.finish(timing, began, ended),
                None => pacer.abandon(timing),
            }
        }
        pacer.note_unfinished(asked);
    }

    fn learn(&self, is_hurried: bool) {
        let now = clock::now();
        let Some(since) = self.pacer.lock().history_needed(now, is_hurried) else { return };
        let histories = self.neighbours.histories(now, since);
        self.pacer.lock().learn(now, is_hurried, &histories);
    }

    /// For timings in a context that is gone.
    pub fn abandon(&self, timer: &mut Timer) {
        timer.unfinished().for_each(|timing| self.pacer.lock().abandon(timing));
    }
}

/// Waits until a launch may go, and makes it. `leased` is the weight and the cost of the thread's launches
/// since its last such call.
pub fn launch(
    tenant: &'static Tenant,
    context: &Context,
    (kind, stream): (Kind, Stream),
    leased: (Nanos, Nanos),
    launch: impl FnOnce() -> Outcome,
) -> Outcome<Option<Lease>> {
    let Some(pace) = context.card.pace() else { return launch().map(|()| Some(Lease::ENDLESS)) };
    let mut now = clock::now();
    if tenant.monitor.note_launch(tenant, now) {
        pace.look_round(tenant, context.card, now);
    }
    let (asked, mut request) = (now, Launch::new(now, kind, stream.identity()));
    request.weight_leased = leased.0;

    let mut pacer = pace.pacer.lock();
    pacer.report(now, leased.1);
    if let Kind::Kernel { function, .. } = kind
        && pacer.is_new(kind)
        && parking_lot::MutexGuard::unlocked(&mut pacer, || cuda::name_contains(function, b"nccl"))
    {
        pacer.expect_spin(kind);
    }
    let admission = loop {
        request.can_collect = !tenant.captures.any_open();
        let wait = match pacer
            .admit(now, &mut request, || pace.neighbours.demand(now, !pace.neighbours.manner().burst))
        {
            Ok(admission) => break admission,
            Err(wait) => wait,
        };
        let is_unpriced = pacer.lacks_price(kind);
        drop(pacer);
        clock::sleep(wait);
        pace.collect(tenant, [context].into_iter());
        if is_unpriced {
            pace.learn(true);
        }
        let began = std::mem::replace(&mut now, clock::now());
        if request.is_held_back {
            pace.counters.add_wait(began, now);
        }
        if now > asked + LONG_WAIT && tenant.monitor.burying.is_due(now) {
            tenant.ledger.forget_the_dead();
        }
        tenant.monitor.note_launch(tenant, now);
        pacer = pace.pacer.lock();
    };
    drop(pacer);

    if admission.recalls_leases {
        lease::recall();
    }
    let Some(timing) = admission.timing else { return launch().map(|()| admission.lease) };
    let (outcome, is_timed) = context.timer.time(timing, stream, launch);
    if !is_timed {
        pace.pacer.lock().abandon(timing);
    }
    outcome.map(|()| admission.lease)
}

/// Before a context or the process ends, or a short process would never pay for its kernels.
pub fn pay_up(tenant: &Tenant, context: &Context) {
    if let Some(pace) = context.card.pace() {
        pace.collect(tenant, [context].into_iter());
        pace.learn(true);
        pace.pacer.lock().pay_up(clock::now());
        pace.count_busy();
    }
}

/// After the program has waited for the card. Those who stand back for it can go on at once, and must
/// hear of its next launch.
pub fn after_waiting(tenant: &'static Tenant) {
    if paces(tenant).any(|(_, pace)| pace.pacer.lock().is_awaited()) {
        lease::end();
        collect_all(tenant);
        paces(tenant).for_each(|(_, pace)| pace.pacer.lock().note_waited(clock::now()));
    }
}

fn paces(tenant: &'static Tenant) -> impl Iterator<Item = (&'static Card, &'static Pace)> {
    tenant.cards_in_use().filter_map(|card| Some((card, card.pace()?)))
}

fn collect_all(tenant: &'static Tenant) {
    let contexts = tenant.contexts.all();
    for (card, pace) in paces(tenant) {
        pace.collect(
            tenant,
            contexts.iter().map(|context| &**context).filter(|context| context.card.id == card.id),
        );
    }
}

/// Forgets prices whose handles the driver may now give to other code.
pub fn forget_prices(tenant: &'static Tenant, is_stale: impl Fn(&Kind) -> bool) {
    paces(tenant).for_each(|(_, pace)| pace.pacer.lock().forget(&is_stale));
}
