//! The slow path of a launch: asks the limiter, waits as long as it says, and times the launch if it wants that.

use aliquot_share::limiter::tuning::POLL;
use aliquot_share::limiter::{Awaited, LaunchKey, Reason, Request, Step, TimingId};
use aliquot_share::time::Nanos;

use super::budget::{self, NewBudget};
use super::host::ProcessHost;
use super::monitor;
use crate::base::driver::cuda::Stream;
use crate::base::outcome::Outcome;
use crate::base::{clock, epoch, nesting};
use crate::state::compute::{MonitorState, Timer};
use crate::state::context::Context;
use crate::state::tenant::Tenant;

/// Waits until a launch may go, and then runs it. Returns what the thread may launch next without asking.
pub fn throttle(
    tenant: &'static Tenant,
    context: &Context,
    key: LaunchKey,
    stream: Stream,
    launch: impl FnOnce() -> Outcome,
) -> Outcome<NewBudget> {
    let spent = budget::take_spent(context.card);
    // The count is read before the limiter is looked for, so that a limit which arrives in between ends this budget.
    let unlimited = NewBudget::unlimited();
    let Some(host) = ProcessHost::for_context(tenant, context) else { return launch().map(|()| unlimited) };

    let mut request = Request::new(key, stream.identity(), spent);
    let asked_at = clock::now();
    let mut now = asked_at;
    let (admission, recalls) = loop {
        let recalls = epoch::recalls();
        monitor::note_launch(tenant, now);
        request.can_collect = !tenant.captures.any_open();
        let (length, reason, marker) = match host.card_limiter.limiter.admit(&host, &mut request) {
            Step::Go(admission) => break (admission, recalls),
            Step::Wait { length, reason, marker } => (length, reason, marker),
        };
        // A marker is a timing of nothing. It tells the limiter when the stream's earlier work has finished.
        if let Some(marker) = marker {
            let _ = timed(tenant, context, marker, stream, || Ok(()));
        }
        nesting::outside_hook(|| wait(length, reason));
        let began = std::mem::replace(&mut now, clock::now());
        if reason.is_throttle() {
            host.card_limiter.counters.add_wait(began, now);
        }
        // A long wait may be for the debt of a killed process, whose work will never run. Reaping cancels that debt.
        if now > asked_at + MonitorState::REAP_INTERVAL && tenant.monitor.reap_timer.allows(now) {
            tenant.ledger.reap();
        }
    };

    match admission.timing {
        Some(timing) => timed(tenant, context, timing, stream, launch)?,
        None => launch()?,
    }
    Ok(NewBudget { grant: admission.grant, recalls })
}

fn wait(length: Nanos, reason: Reason) {
    // A sleep ends late. When the launch is waiting only for a short queue to drain, that would leave the card idle,
    // so the last part of such a wait is a spin.
    match reason {
        Reason::Queue if length <= POLL => clock::spin(length),
        Reason::Queue => clock::sleep(length - POLL),
        _ => clock::sleep(length),
    }
}

/// Runs a launch between two events, and tells the limiter if it could not be timed.
fn timed(
    tenant: &Tenant,
    context: &Context,
    id: TimingId,
    stream: Stream,
    launch: impl FnOnce() -> Outcome,
) -> Outcome {
    let (outcome, is_timed) = context.timer.time(id, stream, &tenant.captures, launch);
    if let Some(card_limiter) = context.card.limiter.get().filter(|_| !is_timed) {
        card_limiter.limiter.abandon(id, Timer::is_unsupported());
    }
    outcome
}

/// Tells the limiters that the program has waited for the card, so that neighbours that are waiting for its work can
/// continue at once.
pub fn after_waiting(tenant: &Tenant, awaited: Awaited) {
    // With several cards, it is not known which one the wait was for. `Event` promises the least about each.
    let awaited = if ProcessHost::active(tenant).count() > 1 { Awaited::Event } else { awaited };
    for host in ProcessHost::active(tenant).filter(|host| host.card_limiter.limiter.is_awaited()) {
        host.card_limiter.limiter.note_synchronized(&host, budget::take_spent(host.card), awaited);
    }
}

/// Forgets the estimates for code whose handles the driver may now reuse.
pub fn forget_estimates(tenant: &Tenant, is_stale: impl Fn(&LaunchKey) -> bool) {
    ProcessHost::all(tenant).for_each(|host| host.card_limiter.limiter.forget(&is_stale));
}
