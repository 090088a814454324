//! Tracks linear allocations, which `cuMemAlloc` and its relatives make, and counts the pages that they occupy.
//!
//! An allocation of a page or more has pages of its own. Smaller allocations share pages, and a shared page counts
//! until its last allocation is freed.

use aliquot_share::Bytes;

use super::page::{PAGE, whole_pages};
use super::table::Table;
use crate::state::context_id::ContextId;

/// The driver aligns every allocation to at least this many bytes.
const SMALLEST_CELL: u64 = 512;

/// Describes one linear allocation.
#[derive(Clone, Copy, Default)]
pub struct Allocation {
    /// The size is zero only in the default value, which stands for no allocation.
    size: u64,
    /// The lowest bit says whether the memory is managed, and the other bits hold the context's ID.
    tag: u64,
}

impl Allocation {
    #[inline(always)]
    pub fn new(size: Bytes, owner: ContextId, is_managed: bool) -> Self {
        Self { size: size.0.max(1), tag: owner.0 << 1 | u64::from(is_managed) }
    }

    fn owner(self) -> ContextId {
        ContextId(self.tag >> 1)
    }

    #[inline(always)]
    fn is_managed(self) -> bool {
        self.tag & 1 == 1
    }
}

/// Returns the most of a shared page that a small allocation can occupy: its size, rounded up to a power of two.
#[inline(always)]
fn cell(size: u64) -> u64 {
    2 << ((size - 1) | (SMALLEST_CELL - 1)).ilog2()
}

/// Holds a process's linear allocations on one card, by address.
#[derive(Default)]
pub struct Linear {
    allocations: Table<Allocation>,
    /// The occupied bytes of each shared page, by page number.
    shared_pages: Table<u64>,
    total: u64,
    managed: u64,
}

impl Linear {
    #[inline(always)]
    pub fn total(&self) -> u64 {
        self.total
    }

    /// Returns the part of the total that is managed memory.
    pub fn managed(&self) -> u64 {
        // The count can run high: a managed allocation may be the first in a shared page, and a plain one the last.
        self.managed.min(self.total)
    }

    /// Returns whether an allocation may fit in a shared page that is already counted.
    pub fn has_room_for(&self, size: Bytes) -> bool {
        size.0 < PAGE
            && self.shared_pages.entries().any(|(_, occupied)| occupied + cell(size.0.max(1)) <= PAGE)
    }

    #[inline(always)]
    pub fn add(&mut self, address: u64, allocation: Allocation) {
        let replaced = std::mem::replace(self.allocations.entry(address), allocation);
        if replaced.size != 0 {
            self.forget(address, replaced);
        }
        let cost = self.pages_of(address, allocation.size, |pages, page, cell| {
            let occupied = pages.entry(page);
            *occupied += cell;
            *occupied == cell
        });
        self.total += cost;
        if allocation.is_managed() {
            self.managed += cost;
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, address: u64) -> Option<Allocation> {
        let allocation = self.allocations.remove_if(address, |_| true)?;
        self.uncount(address, allocation);
        Some(allocation)
    }

    pub fn remove_all_of(&mut self, owner: ContextId) {
        let owned =
            Vec::from_iter(self.allocations.entries().filter(|(_, allocation)| allocation.owner() == owner));
        owned.into_iter().for_each(|(address, _)| _ = self.remove(address));
    }

    /// Drops an allocation whose address the driver has reused, which shows that it was freed past the hooks.
    #[cold]
    fn forget(&mut self, address: u64, allocation: Allocation) {
        self.uncount(address, allocation);
    }

    #[inline(always)]
    fn uncount(&mut self, address: u64, allocation: Allocation) {
        let cost = self.pages_of(address, allocation.size, |pages, page, cell| {
            let left = pages.remove_if(page, |occupied| {
                *occupied -= cell;
                *occupied == 0
            });
            left == Some(0)
        });
        self.total -= cost;
        if allocation.is_managed() {
            self.managed = self.managed.saturating_sub(cost);
        }
    }

    /// Returns the bytes of the pages that only this allocation occupies. For each shared page, `is_alone_in`
    /// updates the page's count and says whether the allocation is the only one there.
    #[inline(always)]
    fn pages_of(
        &mut self,
        address: u64,
        size: u64,
        is_alone_in: impl Fn(&mut Table<u64>, u64, u64) -> bool,
    ) -> u64 {
        if size >= PAGE {
            return whole_pages(Bytes(size)).0;
        }
        let (first, last) = (address / PAGE, address.wrapping_add(size - 1) / PAGE);
        let mut pages = u64::from(is_alone_in(&mut self.shared_pages, first, cell(size)));
        if last != first {
            std::hint::cold_path();
            pages += u64::from(is_alone_in(&mut self.shared_pages, last, cell(size)));
        }
        pages * PAGE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_size(size: u64) -> Allocation {
        Allocation::new(Bytes(size), ContextId(1), false)
    }

    #[test]
    fn a_large_allocation_costs_whole_pages() {
        let mut linear = Linear::default();
        linear.add(PAGE, of_size(PAGE + 1));
        assert_eq!(linear.total(), 2 * PAGE);
    }

    #[test]
    fn a_shared_page_counts_until_its_last_allocation_goes() {
        let mut linear = Linear::default();
        linear.add(PAGE, of_size(PAGE / 2));
        assert!(linear.has_room_for(Bytes(PAGE / 2)));
        linear.add(PAGE + PAGE / 2, of_size(PAGE / 2));
        assert!(!linear.has_room_for(Bytes(1)));

        linear.remove(PAGE);
        assert_eq!(linear.total(), PAGE);
        linear.remove(PAGE + PAGE / 2);
        assert_eq!(linear.total(), 0);
    }
}
