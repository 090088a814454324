//! Takes in timings, the board and NVML's figures.

use super::State;
use crate::limiter::activity::{Peer, Span};
use crate::limiter::cost::{Lesson, Ran, Timing};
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

    /// `identity` is there if the board was searched for newcomers.
    pub fn take_peers(&mut self, now: Nanos, peers: Vec<Peer>, identity: Option<Identity>) {
        if let Some(identity) = identity {
            self.record.sign(now, identity, self.qos.priority, self.qos.burst);
            self.rescanned_at = now;
        }
        let loads = peers.iter().map(|peer| peer.activity.load).chain([self.load]);
        self.load = loads.max_by_key(|load| load.read_at).unwrap_or_default();
        self.account.round = Turns::round(self.activity.longest_launch.min(MAX_WAIT), now, &peers);
        let shortfalls = peers.iter().filter(|peer| peer.is_recent(now)).map(|peer| peer.activity.shortfall);
        self.account.others_shortfall = shortfalls.max().unwrap_or(0);
        (self.peers, self.peers_read_at) = (peers, now);
    }

    /// `finished` has every timing that had ended at `now`.
    pub fn take_timings(&mut self, now: Nanos, finished: Option<Vec<(TimingId, Option<Ran>)>>) {
        let Some(finished) = finished else { return };
        for (id, ran) in finished {
            let lateness = ran.map(|ran| self.queue.lateness(id, ran.span.0)).unwrap_or_default();
            if let Some((launch, ran)) = self.finish(id, ran.map(|ran| ran.span.1)).zip(ran) {
                self.learn(now, launch, ran, lateness);
            }
        }
        self.queue.note_unfinished(now);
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
        // A collective does not pay for its spin, so the launches that overlap it must.
        let uncovered = if launch.is_collective { 1.0 } else { self.queue.cover(span) };
        let is_clean = self.is_clean(now, &launch, ran);
        // The launches that were queued behind a kernel which had grown may have grown too.
        let was_growing = std::mem::take(&mut self.is_growing);
        if was_growing && is_clean && untimed > 0 {
            self.charge(now, late as i64, 0);
        }
        if launch.is_lead_in {
            return;
        }
        let length = (span.1 - span.0).saturating_sub(EVENT_BIAS);
        let shared = (!is_clean).then(|| self.own_part(now, span));
        let timing = Timing {
            length,
            shared,
            is_suspect: self.is_card_suspect(now),
            was_idle,
            uncovered,
            was_throttled: launch.was_throttled,
        };
        let Some(Lesson { cost, estimate, believed, is_new_collective }) =
            self.costs.learn(now, launch.key, timing)
        else {
            return;
        };
        let TimedLaunch { key, charged, .. } = launch;
        self.trace.add(now, || Event::Timing { code: key.code, length, is_clean, charged, cost, estimate });

        if let Some(is_new) = is_new_collective {
            return self.keep_in_step(now, launch.launched, length.saturating_sub(cost), is_new);
        }
        let correction = cost as i64 + self.reconciler.correction - charged as i64;
        // If the kernel has grown, so have the untimed launches before it. They show in how late it began.
        self.is_growing = is_clean && cost as f64 > CHANGE_FACTOR * charged.max(SHORTEST_LAUNCH) as f64;
        let has_grown = self.is_growing && !was_growing;
        let unpaid = if has_grown { late.min(cost.saturating_mul(untimed / charged.max(1))) } else { 0 };
        self.charge(now, correction + unpaid as i64, 0);
        self.settle_doubt(now, key.code, length, if is_clean { length.saturating_sub(believed) } else { 0 });
    }

    /// What was not believed of a long timing is charged later, unless the next timing of that code is short.
    fn settle_doubt(&mut self, now: Nanos, code: usize, length: Nanos, excess: Nanos) {
        match self.doubted {
            Some((doubted, _)) if doubted == code && length < MAX_WAIT => self.doubted = None,
            Some((doubted, _)) if doubted == code || excess > 0 => self.charge_doubted(now),
            _ => {}
        }
        self.doubted = (excess > 0).then_some((code, excess)).or(self.doubted);
    }

    pub fn charge_doubted(&mut self, now: Nanos) {
        if let Some((_, excess)) = self.doubted.take() {
            self.charge(now, excess as i64, 0);
        }
    }

    /// Whether nobody else can have had the card between the events of a launch.
    fn is_clean(
        &self,
        now: Nanos,
        launch: &TimedLaunch,
        Ran { span: (began, ended), was_idle }: Ran,
    ) -> bool {
        // What a neighbour launched while this process had the card may have waited a slice for it.
        let mut since = launch.busy_since.clamp(began.saturating_sub(ROUND / 2), began);
        // After an idle start, a switch back from a neighbour may be in the span. It is lost in a long one.
        if was_idle && ended - began < TICK {
            since = since.min(launch.follows);
        }
        // At a handover, the two processes' clocks differ by a little.
        let margin = ((ended - began) / TIMINGS_KEPT as u64).min(LINGER);
        let exposed = (since + margin, ended - margin);
        !self.is_card_suspect(now) && self.peers.iter().all(|peer| peer.overlap(exposed) == 0.0)
    }

    /// A collective's spin is not charged, but it keeps neighbours from the card. Starting later by some of
    /// it brings the process into step with its slower peer.
    fn keep_in_step(&mut self, now: Nanos, launched: Nanos, spin: Nanos, is_new: bool) {
        if is_new {
            self.account.cap_debt(now);
        }
        let since = launched.saturating_sub(std::mem::replace(&mut self.last_collective, launched));
        self.account.delay(spin.min(MAX_WAIT) * since.min(MAX_QUEUE) / MAX_QUEUE / 2);
    }

    /// Whether processes without a notice may be using the card.
    pub(super) fn is_card_suspect(&self, now: Nanos) -> bool {
        let is_unexplained = self.reconciler.others > SIGNIFICANT_LOAD && self.recent_peers(now) == 0;
        now > self.load.read_at + 2 * RECENT
            || self.load.suspected_at > 0 && now < self.load.suspected_at + NVML_MEMORY
            || self.load.unmanaged > 0 && is_unexplained
    }

    /// The part of the card that this process is thought to have had during a shared timing.
    fn own_part(&self, now: Nanos, span: Span) -> f64 {
        let sharers = |can_pause| -> f64 {
            self.peers.iter().filter(|peer| peer.can_pause == can_pause).map(|peer| peer.overlap(span)).sum()
        };
        // The rest never allow a clean timing. The process has what they leave of the card, or else an equal part.
        let rest = sharers(false) + if self.is_card_suspect(now) { self.load.unmanaged.into() } else { 0.0 };
        let left = (1.0 - self.reconciler.others).max(1.0 / (1.0 + rest));
        // At or under the share, it would never idle, and so never learn that they had gone.
        let left = left.max(self.account.share() + SIGNIFICANT_LOAD).min(1.0);
        // Beside neighbours that can pause, a clean timing will come. Until then, too little is the safer charge.
        left.min(1.0 / (1.0 + sharers(true)))
    }

    /// If NVML is to be read now, the number of managed processes that it should list.
    pub fn nvml_due(&self, now: Nanos) -> Option<usize> {
        let is_due = UnmanagedWatch::is_due(now, self.load, self.load.read_at == self.activity.load.read_at);
        is_due.then(|| UnmanagedWatch::managed(&self.peers))
    }

    pub fn take_reading(&mut self, now: Nanos, reading: CardReading, own: Identity) {
        self.load = self.unmanaged.update(now, &reading, self.load, own, &self.peers);
        self.activity.load = self.load;
        self.trace.add(now, || Event::Nvml { reading });
    }

    /// Returns how long to sleep before the next tick.
    pub fn tick(&mut self, now: Nanos) -> Nanos {
        let is_alone = self.recent_peers(now) == 0 && !self.is_card_suspect(now);
        let owed = self.reconciler.update(self.load, is_alone, self.can_time);
        let has_work = match self.throttled {
            Some(reason) => reason != Reason::Priority,
            None => now < self.queue.expected_idle_at() + TICK,
        };
        let wants_more =
            (self.turns.is_greedy() || self.turns.demand > self.account.share()) && has_work && !is_alone;
        self.account.charge(now, owed);
        self.activity.shortfall = self.account.measure_shortfall(now, wants_more);
        self.add_to_trace(now, NVML_PERIOD);

        // A budget has no clock, so this is what ends it.
        self.recall();
        self.publish(now);
        let next_quiet = Quiet::next_of_others(now, &self.peers).and_then(|from| from.checked_sub(now));
        // Others yield to a process of high priority for only as long as it says that it has work.
        let period = if self.qos.priority == Priority::High { BATCH } else { TICK };
        next_quiet.filter(|&wait| wait > 0).unwrap_or(period).min(period)
    }

    pub fn has_work(&self) -> bool {
        self.queue.is_timing(|_| true) || self.reconciler.is_billing
    }

    /// Takes a snapshot if the last one is older than `period`.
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
