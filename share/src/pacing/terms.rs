//! What a pacer is given, and what it answers.

use std::hash::Hash;

use super::bill::Turn;
use super::{Allowance, Nanos, Notice, TimingId};
use crate::Priority;

/// Launches of one kind take about as long as each other.
pub trait Kind: Copy + Eq + Hash {
    /// Stands for all the kinds that run the same code. Its price serves a new one until that has its own.
    fn family(self) -> Self;
}

/// What a process is held to on one card.
pub struct Terms<'a> {
    /// Each applies. With none, launches are only announced.
    pub allowances: Vec<Allowance<'a>>,
    /// Whether it may take time that others leave idle.
    pub may_burst: bool,
    /// Whom it stands back for, or who stands back for it.
    pub priority: Priority,
    /// Where it tells its neighbours of its work.
    pub notice: &'a Notice,
}

/// A launch that asks to go, for as often as it must ask.
#[derive(Clone, Copy)]
pub struct Launch<K> {
    pub(super) kind: K,
    pub(super) stream: u64,
    pub(super) asked: Nanos,
    pub(super) turn: Option<Turn>,
    /// How much of a lease its thread has used since it last asked.
    pub weight_leased: Nanos,
    /// False while timings cannot be read, as during a capture.
    pub can_collect: bool,
    /// Whether the wait that it was last given is for its share or its priority, and not for the card.
    pub is_held_back: bool,
}

impl<K> Launch<K> {
    /// `stream` tells the process's streams apart.
    pub fn new(now: Nanos, kind: K, stream: u64) -> Self {
        Self {
            kind,
            stream,
            asked: now,
            turn: None,
            weight_leased: 0,
            can_collect: true,
            is_held_back: false,
        }
    }
}

/// A launch may go.
#[derive(Clone, Copy, Debug)]
pub struct Admission {
    /// If there, the launch is to be timed and then given to `Pacer::finish` or `Pacer::abandon`.
    pub timing: Option<TimingId>,
    /// If there, the thread need not ask for its next launches.
    pub lease: Option<Lease>,
    /// Every thread is to give up its lease, so that none of their launches goes untimed.
    pub recalls_leases: bool,
}

/// Leave to launch without asking. What is launched goes to `Pacer::report` later.
#[derive(Clone, Copy, Debug)]
pub struct Lease {
    /// The weight that may be launched, of all kinds together.
    pub length: Nanos,
    /// What a launch of this kind uses up, unless it must always ask.
    pub weight: Option<Nanos>,
    /// What a launch of this kind costs.
    pub price: Nanos,
}

impl Lease {
    /// For a process that is not paced.
    pub const ENDLESS: Self = Self { length: 0, weight: Some(0), price: 0 };
}
