//! The table of this process's CUDA contexts. `ops::context` adds and removes them, and finds the one that a call
//! is made in.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::{FxHashMap, FxHashSet};

use super::card::{Card, Cards};
use super::compute::Timer;
use super::context_id::ContextId;
use super::lock_order;
use super::memory::QueuedFrees;
use crate::base::driver::cuda::{ContextHandle, Device};
use crate::base::epoch;
use crate::base::lock::{Leaf, RwLock};

/// Names a use of code that may make the driver take memory, the first time that it happens in a context.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum CodeUse {
    /// A call that makes the driver load a function or a kernel, or a symbol of a module or a library. For a
    /// symbol, `name` is a hash of its name.
    Load { handle: usize, name: u64 },
    /// A launch of a function or a graph. Stacks and the heap grow only at a launch.
    Launch(usize),
}

/// Holds the shim's state for one context.
pub struct Context {
    pub id: ContextId,
    pub card: &'static Card,
    pub timer: Timer,
    /// The uses of code that have happened in this context before, and so take no more memory.
    pub seen_uses: RwLock<Leaf, FxHashSet<CodeUse>>,
    pub queued_frees: QueuedFrees,
    /// Whether a call with no hook created the context. The shim may then miss its destruction too.
    pub is_adopted: bool,
}

impl Context {
    pub fn new(id: ContextId, card: &'static Card, handle: ContextHandle, is_adopted: bool) -> Self {
        Self {
            id,
            card,
            timer: Timer::new(handle),
            seen_uses: RwLock::default(),
            queued_frees: QueuedFrees::default(),
            is_adopted,
        }
    }
}

impl Drop for Context {
    /// Tells the limiter not to wait for the timings that were still pending.
    fn drop(&mut self) {
        if let Some(card_limiter) = self.card.limiter.get() {
            self.timer.take_pending().for_each(|timing| card_limiter.limiter.abandon(timing, false));
        }
    }
}

type Table = FxHashMap<ContextHandle, Arc<Context>>;

/// Holds the contexts on all cards.
#[derive(Default)]
pub struct Contexts {
    by_handle: RwLock<lock_order::Contexts, Table>,
    next_id: AtomicU64,
    /// If the process sees one card and has one context, this is that context's ID plus one. Otherwise it is zero.
    sole_id: AtomicU64,
}

impl Contexts {
    pub fn new_id(&self) -> ContextId {
        ContextId(self.next_id.fetch_add(1, Relaxed))
    }

    /// Returns the only context, if the process sees one card and has one context. It takes no lock.
    #[inline(always)]
    pub fn sole(&self) -> Option<ContextId> {
        self.sole_id.load(Relaxed).checked_sub(1).map(ContextId)
    }

    pub fn get(&self, handle: ContextHandle) -> Option<Arc<Context>> {
        self.by_handle.read().get(&handle).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Context>> {
        self.by_handle.read().values().cloned().collect()
    }

    /// Returns the newest context on a device. It is the best guess at the current context if the driver cannot say.
    pub fn newest_on(&self, device: Device) -> Option<Arc<Context>> {
        let by_handle = self.by_handle.read();
        let on_device = by_handle.values().filter(|context| context.card.device == device);
        on_device.max_by_key(|context| context.id.0).cloned()
    }

    /// Returns the contexts that are known to exist still, for use at exit. It does not wait for the lock, whose
    /// holder may never run again.
    pub fn alive_at_exit(&self) -> Vec<Arc<Context>> {
        let Some(by_handle) = self.by_handle.try_read() else { return Vec::new() };
        by_handle.values().filter(|context| !context.is_adopted).cloned().collect()
    }

    /// Adds a context, and returns the one that had its handle before.
    pub fn insert(
        &self,
        cards: &Cards,
        handle: ContextHandle,
        context: Arc<Context>,
    ) -> Option<Arc<Context>> {
        self.change(cards, |by_handle| by_handle.insert(handle, context))
    }

    pub fn remove_where(&self, cards: &Cards, is_gone: impl Fn(&Context) -> bool) {
        self.change(cards, |by_handle| by_handle.retain(|_, context| !is_gone(context)));
    }

    /// Tells a card's new limiter whether the process has a context there. Later changes do so too.
    pub fn inform_limiter(&self, card: &Card) {
        inform_limiter(&self.by_handle.read(), card);
    }

    fn change<T>(&self, cards: &Cards, change: impl FnOnce(&mut Table) -> T) -> T {
        let has_one_card = Device::count() == Ok(1);
        let mut by_handle = self.by_handle.write();
        let result = change(&mut by_handle);
        let sole = by_handle.values().next().filter(|_| has_one_card && by_handle.len() == 1);
        self.sole_id.store(sole.map_or(0, |context| context.id.0 + 1), Relaxed);
        epoch::invalidate_caches();
        cards.in_use().for_each(|card| inform_limiter(&by_handle, card));
        result
    }
}

fn inform_limiter(by_handle: &Table, card: &Card) {
    if let Some(limiter) = card.limiter.get() {
        limiter.set_has_context(by_handle.values().any(|context| context.card.id == card.id));
    }
}
