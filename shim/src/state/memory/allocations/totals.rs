//! Adds up every kind of memory that a process holds on a card, and reconciles the sum with what the driver
//! reports.
//!
//! Memory is *tracked* if the shim knows which call took it and when it is freed. Whatever the driver reports
//! beyond the tracked memory is *overhead*: code, stacks, padding, and anything taken by a call that has no hook.

use aliquot_share::Bytes;
use rustc_hash::FxHashMap;

use super::linear::Linear;
use super::page::PAGE;
use super::pools::Pools;
use crate::state::context_id::ContextId;

/// Identifies tracked memory that is neither linear nor in a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Item {
    /// The memory that a context takes when it is created.
    Context(ContextId),
    /// An array or a mipmap, by its handle.
    Array(u64),
    /// A block from `cuMemCreate`, by the number that the shim gave it.
    Block(u64),
    /// A heap or `printf` buffer that the program has sized, but that the driver takes only when a kernel needs it.
    PendingHeap(ContextId),
    /// Another process's memory that NVML also reports for this process, by address or handle. It is not charged.
    Import(u64),
}

/// Holds everything that one process has on one card.
#[derive(Default)]
pub struct Allocations {
    pub linear: Linear,
    pub pools: Pools,
    /// Whether NVML reports managed memory as soon as it is allocated. It is `None` until the first such allocation.
    pub is_managed_reported: Option<bool>,
    /// Each item's size, and the context with which it ends, if any.
    items: FxHashMap<Item, (u64, Option<ContextId>)>,
    /// The sum of all items except imports.
    held_in_items: u64,
    pending_heaps: u64,
    imported: u64,
    overhead: u64,
    /// The part of the overhead that was measured in each context.
    overhead_by_context: FxHashMap<ContextId, u64>,
}

impl Allocations {
    /// Returns what the process is charged for.
    #[inline(always)]
    pub fn total(&self) -> Bytes {
        Bytes(self.linear.total() + self.pools.total() + self.held_in_items + self.overhead)
    }

    pub fn size_of(&self, item: Item) -> Option<Bytes> {
        self.items.get(&item).map(|&(size, _)| Bytes(size))
    }

    /// Adds or resizes an item. If the item has an `owner`, it is removed together with that context.
    pub fn set(&mut self, item: Item, size: Bytes, owner: Option<ContextId>) {
        self.remove(item);
        self.items.insert(item, (size.0, owner));
        self.update_sums(item, |sum| *sum += size.0);
    }

    pub fn remove(&mut self, item: Item) {
        if let Some((size, _)) = self.items.remove(&item) {
            self.update_sums(item, |sum| *sum -= size);
        }
    }

    /// Tracks a new context, and removes the part of the overhead that was `measured` for it.
    pub fn add_context(&mut self, context: ContextId, size: Bytes, measured: Bytes) {
        self.overhead = self.overhead.saturating_sub(measured.0);
        self.overhead_by_context.remove(&context);
        self.set(Item::Context(context), size, Some(context));
    }

    /// Removes a context and all the memory that it owns.
    pub fn remove_context(&mut self, context: ContextId) {
        self.linear.remove_all_of(context);
        self.remove_where(|_, _, owner| owner == Some(context));
        self.overhead = self.overhead.saturating_sub(self.overhead_by_context.remove(&context).unwrap_or(0));
    }

    /// Returns how far the usage that the driver has `reported` exceeds the tracked memory.
    pub fn untracked(&self, reported: i64) -> i64 {
        reported - (self.total().0 - self.overhead - self.pending_heaps + self.imported) as i64
    }

    /// Returns whether NVML's report covers all the tracked memory, so that one report gives the exact overhead.
    pub fn is_all_reported(&self) -> bool {
        self.maybe_unreported() + self.pending_heaps == 0
    }

    pub fn has_context(&self) -> bool {
        self.items.keys().any(|item| matches!(item, Item::Context(_)))
    }

    pub fn has_overhead(&self) -> bool {
        self.overhead > 0
    }

    /// Applies a change in overhead that was measured across one call in the context `owner`.
    ///
    /// The change replaces that context's pending heap if it has about the heap's size. For a call that
    /// `may_take_heap`, any larger change does too.
    pub fn adjust_overhead(&mut self, change: i64, owner: Option<ContextId>, may_take_heap: bool) {
        self.overhead = self.overhead.saturating_add_signed(change);
        if let Some(owner) = owner {
            let in_context = self.overhead_by_context.entry(owner).or_default();
            *in_context = in_context.saturating_add_signed(change);
            let was_taken =
                |size| change > 0 && (change.abs_diff(size) <= 2 * PAGE || may_take_heap && change > size);
            self.remove_where(|item, size, _| item == Item::PendingHeap(owner) && was_taken(size as i64));
        }
    }

    /// Limits the overhead to what is `untracked` on the whole card, which may include other tenants' memory.
    pub fn limit_overhead(&mut self, untracked: i64) {
        self.overhead = self.overhead.min(self.most_overhead(untracked));
    }

    /// Brings the overhead into line with the usage that NVML has `reported` for this process.
    ///
    /// The report may or may not include calls `in_flight`, managed memory and pending heaps, so it only bounds the
    /// overhead. It never removes tracked memory, and it lowers the overhead only if `may_fall` is set.
    pub fn reconcile(&mut self, reported: Bytes, in_flight: u64, may_fall: bool) {
        let untracked = self.untracked(reported.0 as i64);
        let least = untracked.saturating_sub_unsigned(in_flight + self.pending_heaps).max(0) as u64;
        let most = if may_fall { self.most_overhead(untracked) } else { u64::MAX };
        self.overhead = self.overhead.clamp(least, most);
    }

    fn most_overhead(&self, untracked: i64) -> u64 {
        untracked.saturating_add_unsigned(self.maybe_unreported()).max(0) as u64
    }

    /// Returns the tracked memory that NVML's report may leave out.
    fn maybe_unreported(&self) -> u64 {
        if self.is_managed_reported == Some(true) { 0 } else { self.linear.managed() }
    }

    fn remove_where(&mut self, is_gone: impl Fn(Item, u64, Option<ContextId>) -> bool) {
        let gone = self.items.iter().filter(|&(&item, &(size, owner))| is_gone(item, size, owner));
        for item in Vec::from_iter(gone.map(|(&item, _)| item)) {
            self.remove(item);
        }
    }

    fn update_sums(&mut self, item: Item, update: impl Fn(&mut u64)) {
        match item {
            Item::Import(_) => update(&mut self.imported),
            Item::PendingHeap(_) => {
                update(&mut self.pending_heaps);
                update(&mut self.held_in_items);
            }
            _ => update(&mut self.held_in_items),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTEXT: ContextId = ContextId(1);

    fn with_context() -> Allocations {
        let mut allocations = Allocations::default();
        allocations.add_context(CONTEXT, Bytes(300), Bytes(0));
        allocations
    }

    #[test]
    fn the_drivers_report_adds_to_tracked_memory_but_never_removes_it() {
        let mut allocations = with_context();
        allocations.reconcile(Bytes(350), 0, true);
        assert_eq!(allocations.total(), Bytes(350));
        allocations.reconcile(Bytes(100), 0, true);
        assert_eq!(allocations.total(), Bytes(300));
    }

    #[test]
    fn a_call_in_flight_is_neither_counted_twice_nor_mistaken_for_a_free() {
        let mut allocations = with_context();
        allocations.reconcile(Bytes(350), 0, true);
        for (reported, in_flight, may_fall) in [(450, 100, true), (350, 100, true), (250, 0, false)] {
            allocations.reconcile(Bytes(reported), in_flight, may_fall);
            assert_eq!(allocations.total(), Bytes(350), "{reported}");
        }
    }

    #[test]
    fn a_pending_heap_is_counted_once_before_and_after_the_driver_takes_it() {
        let mut allocations = with_context();
        allocations.set(Item::PendingHeap(CONTEXT), Bytes(100 * PAGE), Some(CONTEXT));
        for (growth, reported) in [(200, 200), (100, 300)] {
            allocations.adjust_overhead(growth * PAGE as i64, Some(CONTEXT), false);
            allocations.reconcile(Bytes(300 + reported * PAGE), 0, true);
            assert_eq!(allocations.total(), Bytes(300 + 300 * PAGE));
        }
    }
}
