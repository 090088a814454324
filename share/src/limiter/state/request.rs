//! What a launch tells the limiter, and the answer that it gets.

use crate::limiter::budget::{Grant, Spent};
use crate::limiter::cost::LaunchKey;
use crate::limiter::queue::TimingId;
use crate::limiter::snapshot::Reason;
use crate::model::time::Nanos;

/// A launch that asks to go. The same request is passed again after each wait.
#[derive(Clone, Copy)]
pub struct Request {
    /// What kind of launch it is.
    pub key: LaunchKey,
    /// Tells the process's streams apart.
    pub stream: u64,
    /// What its thread has launched without asking since it last asked.
    pub spent: Spent,
    /// Whether timings can be read now. They cannot during a stream capture.
    pub can_collect: bool,
    pub(super) asked_at: Nanos,
    /// When it was last told to wait, and why.
    pub(super) waiting: Option<(Nanos, Reason)>,
    /// Since when it has had the tokens for a turn, and has been waiting only for neighbours.
    pub(super) ready_since: Option<Nanos>,
    /// When it stops waiting for tokens, even if the bucket is still in debt.
    pub(super) deadline: Option<Nanos>,
    /// Whether it has joined the queue for a turn.
    pub(super) is_queued: bool,
}

impl Request {
    /// Returns the request of a launch that has not asked yet.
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
    /// The launch has been charged, and may go.
    Go(Admission),
    /// The launch must ask again later.
    Wait {
        /// How long to sleep first.
        length: Nanos,
        /// What it waits for.
        reason: Reason,
        /// If this is set, the caller must first record a pair of events on the stream, with no launch between them.
        /// They show when the queued work ends, which the neighbours need to know.
        marker: Option<TimingId>,
    },
}

/// What the caller must do for a launch that may go.
#[derive(Clone, Copy, Debug)]
pub struct Admission {
    /// If this is set, the launch must be timed.
    pub timing: Option<TimingId>,
    /// What its thread may launch next without asking.
    pub grant: Grant,
}
