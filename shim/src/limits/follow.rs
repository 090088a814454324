//! Follows policy files that are replaced while the process runs.
//!
//! It takes a thread, because launches and allocations have no time to look at a clock. The thread reads the
//! files again: a watch would miss the kubelet, which swaps a link further up the path.

use std::sync::Once;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use aliquot_share::pacing::{MILLISECOND, Nanos};
use aliquot_share::policy::Policy;

use super::{Error, Limits};
use crate::clock::{self, Every};
use crate::tenant::Tenant;
use crate::thread;

const INTERVAL: Nanos = 500 * MILLISECOND;

pub struct Follower {
    started: Once,
    reading: Every,
    has_complained: AtomicBool,
}

impl Default for Follower {
    fn default() -> Self {
        Self { started: Once::new(), reading: Every::new(INTERVAL), has_complained: false.into() }
    }
}

impl Follower {
    /// For a process that has begun to use a card.
    pub fn start(&'static self, tenant: &'static Tenant) {
        let follow = move || {
            loop {
                clock::sleep(INTERVAL);
                thread::undisturbed(|| {
                    self.catch_up(&tenant.limits);
                    tenant.cards_in_use().for_each(|card| card.follow_limits(tenant));
                });
            }
        };
        self.started.call_once(|| {
            if !tenant.limits.files.is_empty()
                && let Err(error) = thread::spawn(follow)
            {
                log::warn!(
                    "cannot start a thread ({error}), so this process keeps the share that it has now"
                );
            }
        });
    }

    /// Reads the files, unless that has just been done. One that cannot be read keeps its last policy.
    pub fn catch_up(&self, limits: &Limits) {
        if !self.reading.is_due(clock::now()) {
            return;
        }
        let mut failure = None;
        for (index, path) in limits.files.iter().enumerate() {
            match Policy::read(path) {
                Ok(policy) => limits.policies.write()[index] = policy,
                Err(error) => failure = Some(Error::Policy(path.clone(), error)),
            }
        }
        if !self.has_complained.swap(failure.is_some(), Relaxed)
            && let Some(failure) = failure
        {
            log::warn!("the share stays as it was: {failure}");
        }
    }
}
