//! All that the limiter knows of one process on one card. `admit` decides on launches, `learn` takes in timings,
//! the board and NVML, and `publish` tells the neighbours.

mod admit;
mod learn;
mod publish;

pub use admit::{Admission, Request, Step};
pub use publish::Awaited;

use super::account::Accounting;
use super::activity::{Activity, CardLoad, Extension, Peer};
use super::bucket::TokenBucket;
use super::cost::{CostModel, TimingSampler};
use super::qos::YieldPolicy;
use super::queue::Queue;
use super::reconcile::Reconciler;
use super::record::ActivityRecord;
use super::sharing::{Quiet, Turns, UnmanagedWatch};
use super::snapshot::{Event, Reason, Snapshot};
use crate::model::effective::Qos;
use crate::model::time::Nanos;

/// What a process is held to on one card.
pub struct LimiterConfig<'a> {
    /// Each applies. With none, launches are only timed and announced.
    pub buckets: Vec<TokenBucket<'a>>,
    /// Burst and priority.
    pub qos: Qos,
    /// Where it tells its neighbours of its work.
    pub record: &'a ActivityRecord,
    /// The rest of that file, if it has the room.
    pub extension: Option<&'a Extension>,
    /// Whether to keep events for a trace.
    pub is_traced: bool,
}

/// Events that wait to be written, or `None` if there is no trace.
pub struct Trace(Option<Vec<(Nanos, Event)>>);

impl Trace {
    fn add(&mut self, now: Nanos, event: impl FnOnce() -> Event) {
        if let Some(events) = &mut self.0 {
            events.push((now, event()));
        }
    }

    pub fn take(&mut self) -> Vec<(Nanos, Event)> {
        self.0.as_mut().map(std::mem::take).unwrap_or_default()
    }
}

pub struct State<'a> {
    pub account: Accounting<'a>,
    pub costs: CostModel,
    pub trace: Trace,
    qos: Qos,
    record: &'a ActivityRecord,
    extension: Option<&'a Extension>,
    queue: Queue,
    sampler: TimingSampler,
    reconciler: Reconciler,
    turns: Turns,
    quiet: Quiet,
    yielding: YieldPolicy,
    unmanaged: UnmanagedWatch,
    random: fastrand::Rng,

    /// The neighbours, when they were last read, and when the board was last searched for new ones.
    peers: Vec<Peer>,
    peers_read_at: Nanos,
    rescanned_at: Nanos,
    /// The latest reading of NVML by anyone on the board.
    load: CardLoad,
    /// What this process publishes.
    activity: Activity,

    /// The weight that may still be launched before the next look at the bucket.
    batch_left: Nanos,
    /// When that look was, and the stream that it was for, followed by those that went past the batch's end.
    batch_began: Nanos,
    batch_streams: Vec<u64>,
    /// Whether the batch is over the share.
    is_borrowing: bool,
    /// Whether a thread may be launching without asking, and whether all must now stop doing so.
    has_budget_out: bool,
    must_recall: bool,
    /// When threads last gave up their budgets. What they had launched by then may not have been reported.
    unseen_until: Nanos,
    /// Why a launch is being held back, if one is, and when one last was.
    throttled: Option<Reason>,
    throttled_at: Nanos,
    /// Whether the program has waited for its work and launched nothing since.
    is_done: bool,
    can_time: bool,
    /// Whether the latest timing was far above its estimate.
    is_growing: bool,
    last_collective: Nanos,
    /// The code of a very long launch, and the part of its timing that has not been charged.
    doubted: Option<(usize, Nanos)>,
    /// It takes no turns until then, because a neighbour has kept the card for too long.
    skips_turns_until: Nanos,
    /// When the next snapshot began, and its totals so far.
    snapshot: (Nanos, Snapshot),
    has_new_limits: bool,
}

impl<'a> State<'a> {
    pub fn new(config: LimiterConfig<'a>, seed: u64) -> Self {
        let mut state = Self {
            account: Accounting::default(),
            costs: CostModel::default(),
            trace: Trace(config.is_traced.then(Vec::new)),
            qos: config.qos,
            record: config.record,
            extension: None,
            queue: Queue::default(),
            sampler: TimingSampler::default(),
            reconciler: Reconciler::default(),
            turns: Turns::default(),
            quiet: Quiet::default(),
            yielding: YieldPolicy::default(),
            unmanaged: UnmanagedWatch::default(),
            random: fastrand::Rng::with_seed(seed),
            peers: Vec::new(),
            peers_read_at: 0,
            rescanned_at: 0,
            load: CardLoad::default(),
            activity: Activity::default(),
            batch_left: 0,
            batch_began: 0,
            batch_streams: Vec::new(),
            is_borrowing: false,
            has_budget_out: false,
            must_recall: false,
            unseen_until: 0,
            throttled: None,
            throttled_at: 0,
            is_done: false,
            can_time: true,
            is_growing: false,
            last_collective: 0,
            doubted: None,
            skips_turns_until: 0,
            snapshot: Default::default(),
            has_new_limits: true,
        };
        state.reconfigure(config);
        state
    }

    pub fn reconfigure(&mut self, LimiterConfig { buckets, qos, record, extension, .. }: LimiterConfig<'a>) {
        (self.account.buckets, self.qos, self.record, self.extension) = (buckets, qos, record, extension);
        self.has_new_limits = true;
    }

    /// Whether every thread must be told to give up its budget.
    pub fn take_recall(&mut self) -> bool {
        std::mem::take(&mut self.must_recall)
    }

    fn recall(&mut self) {
        self.must_recall |= std::mem::take(&mut self.has_budget_out);
    }

    fn recent_peers(&self, now: Nanos) -> usize {
        self.peers.iter().filter(|peer| peer.is_recent(now)).count()
    }

    /// Adds card time to the debt, or takes it off if negative. Borrowed time is counted and not owed.
    fn charge(&mut self, now: Nanos, card_time: i64, launches: u64) {
        self.account.charge(now, card_time);
        if self.is_borrowing {
            self.account.cap_debt(now);
        }
        self.reconciler.add(card_time, launches);
        self.snapshot.1.charged += card_time;
        self.snapshot.1.launches += launches;
    }
}
