//! Decides whether a launch may go.

use super::State;
use crate::limiter::budget::{Grant, Spent};
use crate::limiter::cost::{Choice, LaunchKey, Quote};
use crate::limiter::qos::{YieldPolicy, wait_for_queue, wait_to_borrow};
use crate::limiter::queue::{TimedLaunch, TimingId};
use crate::limiter::sharing::{Quiet, Turns};
use crate::limiter::snapshot::{Event, Reason};
use crate::limiter::tuning::*;
use crate::model::Priority;
use crate::model::time::Nanos;

/// A launch that asks to go, for as often as it must ask.
#[derive(Clone, Copy)]
pub struct Request {
    /// What kind of launch it is.
    pub key: LaunchKey,
    /// Tells the process's streams apart.
    pub stream: u64,
    /// What its thread has launched without asking since it last asked.
    pub spent: Spent,
    /// False while timings cannot be read, as during a capture.
    pub can_collect: bool,
    asked_at: Nanos,
    /// When it was last told to wait, and why.
    waiting: Option<(Nanos, Reason)>,
    /// Since when it has had the tokens for a turn.
    ready_since: Option<Nanos>,
    /// When it stops waiting for tokens.
    deadline: Option<Nanos>,
    is_queued: bool,
}

impl Request {
    /// A launch that has not asked yet.
    pub fn new(key: LaunchKey, stream: u64, spent: Spent) -> Self {
        Self {
            key,
            stream,
            spent,
            can_collect: true,
            asked_at: 0,
            waiting: None,
            ready_since: None,
            deadline: None,
            is_queued: false,
        }
    }

    pub(in crate::limiter) fn is_new(&self) -> bool {
        self.waiting.is_none()
    }
}

/// The limiter's answer to a launch.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// It has been charged, and may go.
    Go(Admission),
    /// It must ask again later.
    Wait {
        /// After how long.
        length: Nanos,
        /// Why.
        reason: Reason,
        /// If there, events with no launch between them are first to be timed on its stream. They show when the
        /// queued work ends, which neighbours need to know.
        marker: Option<TimingId>,
    },
}

/// The terms on which a launch goes.
#[derive(Clone, Copy, Debug)]
pub struct Admission {
    /// If there, the launch is to be timed.
    pub timing: Option<TimingId>,
    /// What its thread may launch next without asking.
    pub grant: Grant,
}

type Wait = Result<(), (Nanos, Reason)>;

fn wait(length: Option<Nanos>, reason: Reason) -> Wait {
    length.map_or(Ok(()), |length| Err((length, reason)))
}

impl State<'_> {
    /// Takes in what a new request says of the time since the last.
    pub fn arrive(&mut self, now: Nanos, request: &mut Request) {
        request.asked_at = now;
        // No snapshots are taken while the process is idle, so the next one starts here.
        if now > self.snapshot.0 + RECENT {
            self.snapshot.0 = now;
        }
        self.report(now, request.spent);
        self.turns.observe(now, self.queue.expected_idle_at());
    }

    pub fn report(&mut self, now: Nanos, Spent { since, weight, cost, launches }: Spent) {
        if launches > 0 {
            self.batch_left = self.batch_left.saturating_sub(weight);
            self.book(now, since, cost, launches);
            self.record.add_work(now, cost);
        }
    }

    /// Whether the decision on a request needs the latest timings and the board as it is now.
    pub fn needs_news(&self, now: Nanos, request: &Request) -> bool {
        let depends_on_peers = || self.yields() || self.turns.is_over(now) || self.account.wait(now) > 0;
        !request.is_new()
            || now > self.peers_read_at + MAX_SILENCE
            || !self.peers.is_empty() && now > self.peers_read_at + LOW_PRIORITY_QUEUE && depends_on_peers()
    }

    pub fn decide(&mut self, now: Nanos, request: &mut Request) -> Step {
        if let Some((since, reason)) = request.waiting {
            self.turns.note_throttled(now - since);
            if reason == Reason::Quiet && !self.quiet.is_awaited(now) {
                self.quiet.note_paused(now, now - since);
            }
        }
        let mut quote = self.costs.quote(request.key);
        quote.cost = quote.cost.saturating_add_signed(self.reconciler.correction);
        // Even a free launch uses a batch up, so that it is timed now and then.
        quote.weight = quote.weight.max(quote.cost).max(EVENT_BIAS);

        let Err((length, reason)) = self.check(now, request, quote) else {
            return Step::Go(self.launch(now, request, quote));
        };
        // A correction may shorten a long wait, and the next in line must hear when the queued work has ended.
        let until_idle = self.queue.expected_idle_at().saturating_sub(now);
        let is_holding = self.activity.holds_until > now && !self.peers.is_empty();
        let length = length.min(if is_holding { until_idle.clamp(POLL, TICK) } else { TICK });
        request.waiting = Some((now, reason));
        if reason.is_throttle() {
            (self.throttled, self.throttled_at, self.batch_left) = (Some(reason), now, 0);
            self.recall();
        }
        if request.is_queued {
            let is_ready = matches!(reason, Reason::Tokens | Reason::Turn);
            self.activity.ready =
                (now + self.account.wait(now), if is_ready { now + length + BATCH } else { 0 });
        }
        let marker = reason.is_throttle().then(|| self.mark_end(now, request)).flatten();
        self.publish(now);
        Step::Wait { length, reason, marker }
    }

    fn mark_end(&mut self, now: Nanos, request: &Request) -> Option<TimingId> {
        // On a stream that is already idle, the events would only cost the neighbours two switches.
        let is_awaited = self.queue.expected_idle_at() > now && self.recent_peers(now) > 0;
        let is_needed = (is_awaited || self.is_growing) && !self.queue.ends_with_a_timing();
        let is_possible = self.can_time && request.can_collect && self.queue.has_room();
        (is_needed && is_possible).then(|| self.queue.add_marker(now, request.key))
    }

    fn check(&mut self, now: Nanos, request: &mut Request, quote: Quote) -> Wait {
        self.wait_for_card(now, request)?;
        let idle_at = self.queue.expected_idle_at();
        if self.qos.priority != Priority::High && !self.quiet.is_awaited(now) {
            wait(self.quiet.wait_for_others(now, idle_at.max(now) + quote.cost, &self.peers), Reason::Quiet)?;
        }
        // A batch ends only on the stream that began it, so that launches which would overlap still do.
        let is_covered = quote.weight < self.batch_left;
        let joins = self.batch_streams.len() < TIMINGS_KEPT && !self.batch_streams.contains(&request.stream);
        let is_in_batch = (is_covered || joins) && now < self.batch_began + TICK && self.throttled.is_none();
        let is_borrowing = !is_in_batch && self.wait_for_share(now, request, quote)?;
        if let Some(urgent_until) = self.yields_until() {
            let reason = if urgent_until > now { Reason::Priority } else { Reason::Queue };
            wait(self.yielding.wait(now, idle_at, urgent_until), reason)?;
        }

        if !is_in_batch {
            // The length is random, so that the launch which ends a batch is a fair one to time.
            self.batch_left = self.random.u64(BATCH / 2..BATCH);
            (self.batch_began, self.is_borrowing) = (now, is_borrowing);
            self.batch_streams.clear();
        }
        if !is_in_batch || !is_covered {
            self.batch_streams.push(request.stream);
        }
        Ok(())
    }

    /// Without an estimate, or with one that is too low, a flood would queue seconds of work.
    fn wait_for_card(&mut self, now: Nanos, request: &Request) -> Wait {
        let waited = now.saturating_sub(request.asked_at);
        if !request.can_collect || waited >= MAX_WAIT || !self.account.is_limited() {
            return Ok(());
        }
        let is_timing = || self.queue.is_timing(|launch| launch.key.code == request.key.code);
        if self.costs.should_await(request.key, request.is_new(), is_timing) {
            return Err(((waited / 16).max(POLL / 2), Reason::Estimate));
        }
        let longest = MAX_QUEUE.max(2 * self.activity.longest_launch);
        let is_full = |(head, behind): (&TimedLaunch, Nanos)| {
            behind > longest || behind > TIMING_PERIOD && now > head.launched + longest + MAX_WAIT
        };
        wait(
            (!self.queue.has_room() || self.queue.head().is_some_and(is_full)).then_some(BATCH),
            Reason::Queue,
        )
    }

    /// Waits for tokens, and then for a turn. Says whether the launch goes on borrowed time instead.
    fn wait_for_share(
        &mut self,
        now: Nanos,
        request: &mut Request,
        quote: Quote,
    ) -> Result<bool, (Nanos, Reason)> {
        let (debt, idle_at) = (self.account.wait(now), self.queue.expected_idle_at());
        // Siblings that take no turns could keep the bucket in debt for ever, so later debts count only so far.
        let deadline = *request.deadline.get_or_insert(now + 2 * debt + RECENT);
        let for_tokens = debt.min(deadline.saturating_sub(now));
        if for_tokens > 0 {
            self.turns.note_out_of_tokens();
        }
        if self.takes_turns(now) && (for_tokens > 0 || self.turns.is_over(now)) && !request.is_queued {
            request.is_queued = true;
            self.activity.queued_since = now;
        }
        if for_tokens > 0 {
            request.ready_since = None;
            // An unmanaged process cannot say when it wants the card.
            if !self.qos.burst || now < self.load.sampled_at + RECENT {
                return Err((for_tokens, Reason::Tokens));
            }
            let for_owners = wait_to_borrow(now, idle_at, quote.cost, &self.peers);
            return wait(for_owners.map(|it| it.min(for_tokens)), Reason::Tokens).map(|()| true);
        }
        if request.is_queued {
            self.wait_for_turn(now, request, quote)?;
            self.turns.begin(self.account.earned_in(self.account.round), now + self.account.round);
        }
        Ok(false)
    }

    fn wait_for_turn(&mut self, now: Nanos, request: &mut Request, quote: Quote) -> Wait {
        if self.recent_peers(now) == 0 && !self.peers.iter().any(|peer| peer.activity.ready.1 > now) {
            return Ok(());
        }
        let idle_at = self.queue.expected_idle_at();
        let lacks_clean_timing = quote.clean_at.is_some_and(|at| now > at + 2 * self.account.round);
        if lacks_clean_timing && !self.is_card_suspect(now) && !self.quiet.is_awaited(now) {
            self.quiet.ask(now, quote.longest.max(quote.latest), idle_at, &self.peers);
        }
        if self.quiet.is_awaited(now) {
            wait(self.quiet.wait_for_own(now, &self.peers), Reason::Quiet)?;
            self.quiet.note_launch(now, quote.longest.max(quote.latest));
            return Ok(());
        }
        // No neighbour can keep a process from the card for long, whatever its notice says.
        if now > *request.ready_since.get_or_insert(now) + self.account.round + MAX_WAIT {
            self.skips_turns_until = now + RECENT;
            return Ok(());
        }
        wait(Turns::wait(now, &self.activity, &self.peers), Reason::Turn)?;
        wait(wait_for_queue(now, idle_at, BATCH), Reason::Turn)
    }

    fn launch(&mut self, now: Nanos, request: &Request, quote: Quote) -> Admission {
        let Request { key, stream, spent, .. } = *request;
        if let Some((_, reason)) = request.waiting {
            let (length, queued) =
                (now - request.asked_at, self.queue.expected_idle_at().saturating_sub(now));
            self.trace.add(now, || Event::Wait { reason, length, cost: quote.cost, queued });
        }
        if request.is_queued {
            (self.activity.queued_since, self.activity.ready) = Default::default();
        }
        let was_throttled = self.throttled_at > self.costs.note_launch(now, key);
        self.batch_left = self.batch_left.saturating_sub(quote.weight);
        let follows = self.queue.busy_since.max(self.queue.expected_idle_at().saturating_sub(ROUND / 2));
        if self.throttled.is_some() && !self.peers.is_empty() {
            self.queue.add_switch(now);
        }
        self.book(now, now, quote.cost, 1);
        let longest = &mut self.activity.longest_launch;
        *longest = quote.longest.max(*longest - *longest / TIMINGS_KEPT as u64);

        // The first launch after a wait finds the stream idle, where events are least exact. So the thread
        // asks again at a random point of its batch, and that launch is the one to time.
        self.sampler.add_weight(spent.weight + quote.weight);
        let defers = !request.is_new() && !quote.is_due && 4 * quote.weight < self.batch_left;
        let choice = self.sampler.choose(now, stream, quote.is_due, defers, &mut self.random);
        let is_timed = choice != Choice::Untimed && self.can_time && self.queue.has_room();
        let entry =
            (is_timed && (!quote.is_known || quote.longest >= BATCH)).then(|| self.record.open_span(now));
        if entry.is_none() {
            self.record.add_work(now, quote.cost);
        }
        let timed = TimedLaunch {
            key,
            launched: now,
            busy_since: self.queue.busy_since,
            follows,
            charged: quote.cost,
            is_known: quote.is_known,
            is_long: quote.longest >= SHORTEST_SLICE,
            is_collective: quote.is_collective,
            is_lead_in: choice == Choice::LeadIn,
            was_throttled,
            entry,
        };
        let timing = is_timed.then(|| self.queue.add_timed(timed));

        // Priority, quiet windows and runs of timings each need the limiter to see every launch.
        let is_quiet_near = Quiet::next_of_others(now, &self.peers)
            .is_some_and(|from| from < self.queue.expected_idle_at() + self.batch_left);
        let sees_all =
            self.qos.priority == Priority::High && !self.peers.is_empty() || self.yields() || is_quiet_near;
        if self.sampler.is_in_run() {
            self.recall();
        }
        let batch = if sees_all || self.sampler.is_in_run() { 0 } else { self.batch_left };
        let batch = if defers { self.random.u64(..=batch) } else { batch };
        self.has_budget_out |= batch > 0;
        self.throttled = None;
        self.activity.set_active(now, now, true);
        self.publish(now);
        let weight = quote.is_settled.then_some(quote.weight);
        Admission { timing, grant: Grant { batch, weight, cost: quote.cost } }
    }

    /// Charges for launches that were made from `since` on.
    fn book(&mut self, now: Nanos, since: Nanos, cost: Nanos, launches: u64) {
        self.charge(now, cost as i64, launches);
        self.queue.add_work(since, cost);
        self.turns.spend(cost);
        self.is_done = false;
    }

    /// A collective needs its peers to run at the same time, which turns on other cards would prevent.
    pub(super) fn takes_turns(&self, now: Nanos) -> bool {
        let is_excused = now < self.skips_turns_until || now < self.last_collective + RECENT;
        self.account.is_limited() && self.qos.priority != Priority::High && !is_excused
    }

    /// Whether this process has low priority, and a neighbour has high.
    fn yields(&self) -> bool {
        self.yields_until().is_some()
    }

    /// If it yields, until when its neighbours of high priority want the card.
    fn yields_until(&self) -> Option<Nanos> {
        (self.qos.priority == Priority::Low).then(|| YieldPolicy::urgent_until(&self.peers))?
    }
}
