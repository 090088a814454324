//! Updates the state from finished timings, the neighbours' records and NVML, and does the periodic tick.

use super::data::State;
use crate::limiter::activity::{Claim, Peer, Span};
use crate::limiter::cost::{Learned, Ran, Timing};
use crate::limiter::floor::Progress;
use crate::limiter::queue::{TimedLaunch, TimingId};
use crate::limiter::record::Identity;
use crate::limiter::sharing::{CardReading, Quiet, Turns, UnmanagedWatch};
use crate::limiter::snapshot::{Event, Reason, Snapshot};
use crate::limiter::tuning::*;
use crate::model::Priority;
use crate::model::time::Nanos;

impl State<'_> {
    pub fn is_rescan_due(&self, now: Nanos) -> bool {
        now >= self.rescanned_at + ROUND / 2
    }

    /// Stores the neighbours as they were just read. `identity` is set if the board was also searched for new ones.
    pub fn take_peers(&mut self, now: Nanos, peers: Vec<Peer>, identity: Option<Identity>) {
        if let Some(identity) = identity {
            self.record.sign(now, identity, self.qos.priority, self.qos.burst);
            self.rescanned_at = now;
        }
        let loads = peers.iter().map(|peer| peer.activity.load).chain([self.load]);
        self.load = loads.max_by_key(|load| load.read_at).unwrap_or_default();
        self.account.round = Turns::round(self.activity.longest_launch.min(MAX_WAIT), now, &peers);
        let shortfalls = peers.iter().filter(|peer| peer.is_recent(now)).map(|peer| peer.activity.shortfall);
        self.account.others_shortfall = shortfalls.max().filter(|_| self.is_booked()).unwrap_or(0);
        let greedy: u64 =
            peers.iter().filter(|it| it.is_recent(now)).map(|it| it.activity.greedy_share).sum();
        self.is_card_tight = greedy > 0 && greedy as f64 / 1000.0 + self.account.share() > TIGHT_CARD;
        self.account.is_credit_limited =
            self.is_card_tight && !self.turns.is_never_idle() && self.floor.claim == Claim::None;
        (self.peers, self.peers_read_at) = (peers, now);
    }

    /// Learns from `finished`, which has every timing that had ended at `now`.
    pub fn take_timings(&mut self, now: Nanos, finished: Option<Vec<(TimingId, Option<Ran>)>>) {
        let Some(finished) = finished else { return };
        for (id, ran) in finished {
            let lateness = ran.map(|ran| self.queue.lateness(id, ran.span.0)).unwrap_or_default();
            if let Some((launch, ran)) = self.finish(id, ran.map(|ran| ran.span.1)).zip(ran) {
                self.learn(now, launch, ran, lateness);
            }
        }
        self.queue.note_unfinished(now);
        let known_until = self.queue.oldest_long_launch().unwrap_or(Nanos::MAX);
        while let Some((key, exclusive)) = self.overlap.next_short(known_until) {
            self.costs.learn_exclusive(key, exclusive);
        }
    }

    pub fn abandon(&mut self, id: TimingId, is_unsupported: bool) {
        self.finish(id, None);
        self.can_time &= !is_unsupported;
    }

    fn finish(&mut self, id: TimingId, ended: Option<Nanos>) -> Option<TimedLaunch> {
        let launch = self.queue.finish(id, ended)?;
        if let Some(entry) = launch.entry {
            self.record.close_span(entry, ended.unwrap_or(launch.launched));
        }
        Some(launch)
    }

    fn learn(&mut self, now: Nanos, launch: TimedLaunch, ran: Ran, (late, untimed): (Nanos, Nanos)) {
        let Ran { span, was_idle } = ran;
        // A collective is not charged for its spin, so the launches that overlap it must pay for their own time.
        let exclusive = if launch.is_collective { Some(1.0) } else { self.exclusive_fraction(&launch, span) };
        let is_clean = self.is_clean(now, &launch, ran);
        // The previous timing showed that a kernel has grown, so the untimed launches behind it may have grown too.
        // They are charged by how late this launch began.
        let was_growing = std::mem::take(&mut self.is_growing);
        if was_growing && is_clean && untimed > 0 {
            self.charge(now, late as i64, 0);
        }
        if launch.is_lead_in {
            return;
        }
        let length = (span.1 - span.0).saturating_sub(EVENT_BIAS);
        let shared = (!is_clean).then(|| self.own_fraction(now, span));
        let timing = Timing {
            length,
            shared,
            may_have_unmanaged: self.may_have_unmanaged(now),
            was_idle,
            exclusive,
            was_throttled: launch.was_throttled,
        };
        let Some(Learned { cost, estimate, accepted, is_new_collective }) =
            self.costs.learn(now, launch.key, timing)
        else {
            return;
        };
        let TimedLaunch { key, charged, .. } = launch;
        self.trace.add(now, || Event::Timing { code: key.code, length, is_clean, charged, cost, estimate });

        if let Some(is_new) = is_new_collective {
            return self.align_with_peer(now, launch.launched, length.saturating_sub(cost), is_new);
        }
        let correction = cost as i64 + self.reconciler.correction - charged as i64;
        // If the kernel has grown, the untimed launches before it probably have too. How late it began shows by how
        // much.
        self.is_growing = is_clean && cost as f64 > CHANGE_FACTOR * charged.max(SHORTEST_LAUNCH) as f64;
        let has_grown = self.is_growing && !was_growing;
        let unpaid = if has_grown { late.min(cost.saturating_mul(untimed / charged.max(1))) } else { 0 };
        self.charge(now, correction + unpaid as i64, 0);
        self.update_deferred_charge(
            now,
            key.code,
            length,
            if is_clean { length.saturating_sub(accepted) } else { 0 },
        );
    }

    /// Returns the fraction of a launch's span that no other launch pays for. For a short launch, that is known later.
    fn exclusive_fraction(&mut self, launch: &TimedLaunch, span: Span) -> Option<f64> {
        if launch.is_long || span.1 - span.0 >= SHORTEST_SLICE {
            return Some(self.overlap.add_long(span));
        }
        self.overlap.add_short((!launch.is_lead_in).then_some(launch.key), span);
        None
    }

    /// Keeps the part of a very long timing that was not accepted, to charge it later. It is dropped if the next
    /// timing of the same code is short, because the kernel was then probably waiting for something else.
    fn update_deferred_charge(&mut self, now: Nanos, code: usize, length: Nanos, excess: Nanos) {
        match self.deferred_charge {
            Some((deferred, _)) if deferred == code && length < MAX_WAIT => self.deferred_charge = None,
            Some((deferred, _)) if deferred == code || excess > 0 => self.charge_deferred(now),
            _ => {}
        }
        self.deferred_charge = (excess > 0).then_some((code, excess)).or(self.deferred_charge);
    }

    pub fn charge_deferred(&mut self, now: Nanos) {
        if let Some((_, excess)) = self.deferred_charge.take() {
            self.charge(now, excess as i64, 0);
        }
    }

    /// Returns whether a timing is clean: no other process can have had the card between its events.
    fn is_clean(
        &self,
        now: Nanos,
        launch: &TimedLaunch,
        Ran { span: (began, ended), was_idle }: Ran,
    ) -> bool {
        // Work that a neighbour launched before the timing began may have waited for a slice, and run during it.
        let mut since = launch.busy_since.clamp(began.saturating_sub(ROUND / 2), began);
        // After an idle start, the span may include the switch back from a neighbour. That matters only if it is
        // short.
        if was_idle && ended - began < TICK {
            since = since.min(launch.follows);
        }
        // When one turn follows another, the two processes' figures for that instant differ slightly.
        let margin = ((ended - began) / HANDOVER_TOLERANCE).min(LINGER);
        let exposed = (since + margin, ended - margin);
        !self.may_have_unmanaged(now) && self.peers.iter().all(|peer| peer.overlap(exposed) == 0.0)
    }

    /// Delays the process by part of a collective's spin. The spin is not charged, but it keeps neighbours off the
    /// card. Starting later brings the process into step with its slower peer, which shortens the next spin.
    fn align_with_peer(&mut self, now: Nanos, launched: Nanos, spin: Nanos, is_new: bool) {
        if is_new {
            self.account.cap_debt(now);
        }
        let since = launched.saturating_sub(std::mem::replace(&mut self.last_collective, launched));
        self.account.delay(spin.min(MAX_WAIT) * since.min(MAX_QUEUE) / MAX_QUEUE / 2);
    }

    /// Returns whether unmanaged processes may be using the card.
    pub(super) fn may_have_unmanaged(&self, now: Nanos) -> bool {
        let is_unexplained = self.reconciler.others > SIGNIFICANT_LOAD && self.recent_peers(now) == 0;
        now > self.load.read_at + 2 * RECENT
            || self.load.suspected_at > 0 && now < self.load.suspected_at + NVML_MEMORY
            || self.load.unmanaged > 0 && is_unexplained
    }

    /// Estimates the fraction of the card that this process had during a shared timing.
    fn own_fraction(&self, now: Nanos, span: Span) -> f64 {
        let sharers = |can_pause| -> f64 {
            let booked = self.peers.iter().filter(|peer| peer.is_booked() && peer.can_pause == can_pause);
            booked.map(|peer| peer.overlap(span)).sum()
        };
        // An unbooked neighbour takes its duty cycle of the card, up to an equal time slice.
        let weight = |peer: &Peer| {
            let duty = peer.activity.duty_cycle.min(500) as f64;
            peer.overlap(span) * duty / (1000.0 - duty)
        };
        let unbooked: f64 = self.peers.iter().filter(|peer| !peer.is_booked()).map(weight).sum();
        // Processes that cannot pause never allow a clean timing. This process is taken to get what they leave of the
        // card, or an equal part if that is more.
        let rest =
            sharers(false) + if self.may_have_unmanaged(now) { self.load.unmanaged.into() } else { 0.0 };
        let left = (1.0 - self.reconciler.others).max(1.0 / (1.0 + rest));
        // The fraction is kept above the share. Otherwise the process would never be throttled, and so would never
        // find out that the others had left.
        let left = left.max(self.account.share() + SIGNIFICANT_LOAD).min(1.0);
        // That throttling has just shown that they are still there, and take their full time slices.
        let left = if self.reconciler.is_saturated(now) { 1.0 / (1.0 + rest) } else { left };
        // Beside neighbours that can pause, a clean timing will come. Until it does, charging too little is the safer
        // error.
        left.min(1.0 / (1.0 + sharers(true) + unbooked))
    }

    /// If it is time to read NVML, returns the number of managed processes that NVML should list.
    pub fn nvml_due(&self, now: Nanos) -> Option<usize> {
        let is_due = UnmanagedWatch::is_due(now, self.load, self.load.read_at == self.activity.load.read_at);
        is_due.then(|| UnmanagedWatch::managed(&self.peers))
    }

    pub fn take_reading(&mut self, now: Nanos, reading: CardReading, own: Identity) {
        self.load = self.unmanaged.update(now, &reading, self.load, own, &self.peers);
        self.activity.load = self.load;
        self.trace.add(now, || Event::Nvml { reading });
    }

    /// Does the periodic work, and returns how long to sleep before the next tick.
    pub fn tick(&mut self, now: Nanos) -> Nanos {
        let is_alone = self.recent_peers(now) == 0 && !self.may_have_unmanaged(now);
        let owed = self.reconciler.update(self.load, is_alone, self.can_time);
        if self.throttled == Some(Reason::Tokens)
            && self.queue.remaining(now) == 0
            && self.recent_peers(now) == 0
        {
            self.reconciler.note_idle(now, TICK);
        }
        let has_work = match self.throttled {
            Some(reason) => reason != Reason::Priority,
            None => now < self.queue.expected_idle_at() + TICK,
        };
        let wants_more = (self.turns.is_greedy() || self.turns.demand > self.account.share())
            && has_work
            && !is_alone
            && self.is_booked();
        self.account.charge(now, owed);
        self.charged += owed;
        self.update_floor(now);
        self.activity.shortfall = self.account.measure_shortfall(now, wants_more);
        self.add_to_trace(now, NVML_PERIOD);

        // The fast path reads no clock, so budgets expire only through this recall.
        self.recall();
        self.publish(now);
        let next_quiet = Quiet::next_of_others(now, &self.peers).and_then(|from| from.checked_sub(now));
        // Neighbours yield to a process of high priority only while its record shows work, so it updates that more
        // often.
        let period = if self.qos.priority == Priority::High { BATCH } else { TICK };
        next_quiet.filter(|&wait| wait > 0).unwrap_or(period).min(period)
    }

    fn update_floor(&mut self, now: Nanos) {
        self.note_activity(now);
        let remaining = self.queue.remaining(now) as i64;
        let progress = Progress {
            share: if self.is_booked() { self.account.share() } else { 0.0 },
            executed: self.charged - remaining,
            tenant_lag: if self.is_borrowing { 0 } else { self.account.balance(now) + remaining },
            lost: self.account.lost(),
        };
        self.missed += self.floor.tick(now, progress) + self.account.take_given_up();
        self.activity.duty_cycle = (self.floor.duty_cycle() * 1000.0) as u64;
    }

    pub fn has_work(&self) -> bool {
        self.queue.is_timing(|_| true) || self.reconciler.is_charging_by_utilisation
    }

    /// Traces any change of the limits, and a snapshot if the previous one is older than `period`.
    pub fn add_to_trace(&mut self, now: Nanos, period: Nanos) {
        if std::mem::take(&mut self.has_new_limits) {
            let cores = self.account.is_limited().then(|| (self.account.share() * 1e4).round() / 100.0);
            self.trace.add(now, || Event::Limits {
                version: env!("CARGO_PKG_VERSION").into(),
                cores,
                qos: self.qos,
            });
        }
        if self.snapshot.0 > 0 && now > self.snapshot.0 + period {
            let (began, totals) = std::mem::replace(&mut self.snapshot, (now, Snapshot::default()));
            let snapshot = Snapshot {
                length: now - began,
                debt: self.account.wait(now),
                queued: self.queue.expected_idle_at().saturating_sub(now),
                shortfall: self.activity.shortfall,
                others_shortfall: self.account.others_shortfall,
                is_greedy: self.turns.is_greedy(),
                neighbours: self.recent_peers(now),
                load: self.load,
                correction: self.reconciler.correction,
                ..totals
            };
            self.trace.add(now, || Event::Snapshot(snapshot));
        }
    }
}
