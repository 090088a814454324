//! The shim's allocator: the program's `malloc`, with a reserve for when that fails.
//!
//! Rust aborts the process when an allocation fails. A program that has reached its limit of address space may well
//! go on, and the shim must not end it for the sake of a short list or a message.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const BLOCK: usize = 512;
/// Each word of the reserve's bitmap covers a row of blocks, and an allocation lies within one row.
const ROW: usize = 64 * BLOCK;
const ROWS: usize = 16;

#[repr(C, align(512))]
struct Heap {
    /// These pages cost no memory until they are used.
    reserve: UnsafeCell<[[u8; ROW]; ROWS]>,
    taken: [AtomicU64; ROWS],
}

// SAFETY: a block is used only by the thread that has set its bit.
unsafe impl Sync for Heap {}

#[global_allocator]
static HEAP: Heap = Heap::new();

impl Heap {
    const fn new() -> Self {
        Self { reserve: UnsafeCell::new([[0; ROW]; ROWS]), taken: [const { AtomicU64::new(0) }; ROWS] }
    }

    /// Returns one bit for each block that an allocation needs. It must fit in a row.
    fn bits(layout: Layout) -> u64 {
        u64::MAX >> (64 - layout.size().div_ceil(BLOCK))
    }

    #[cold]
    fn take_from_reserve(&self, layout: Layout) -> *mut u8 {
        if layout.size() > ROW || layout.align() > BLOCK {
            return null_mut();
        }
        let bits = Self::bits(layout);
        for (row, taken) in self.taken.iter().enumerate() {
            for block in 0..=bits.leading_zeros() as usize {
                let take = |taken: u64| (taken & bits << block == 0).then_some(taken | bits << block);
                if taken.fetch_update(Acquire, Relaxed, take).is_ok() {
                    return self.reserve.get().cast::<u8>().wrapping_add(row * ROW + block * BLOCK);
                }
            }
        }
        null_mut()
    }

    /// Gives an allocation back to the reserve, or returns `false` if it is not from there.
    fn return_to_reserve(&self, address: *mut u8, layout: Layout) -> bool {
        let offset = address.addr().wrapping_sub(self.reserve.get().addr());
        let Some(taken) = self.taken.get(offset / ROW) else { return false };
        taken.fetch_and(!(Self::bits(layout) << (offset % ROW / BLOCK)), Release);
        true
    }
}

// SAFETY: every allocation is the system's, or is a run of blocks that are aligned and that nobody else has.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller vouches for the layout.
        let address = unsafe { System.alloc(layout) };
        if address.is_null() { self.take_from_reserve(layout) } else { address }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        if !self.return_to_reserve(address, layout) {
            // SAFETY: what is not from the reserve is from the system.
            unsafe { System.dealloc(address, layout) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserve_gives_each_block_once_and_takes_it_back() {
        static HEAP: Heap = Heap::new();
        let layout = Layout::array::<u8>(3 * BLOCK - 1).unwrap();
        let take = || Some(HEAP.take_from_reserve(layout)).filter(|address| !address.is_null());
        let all = Vec::from_iter(std::iter::from_fn(take));
        assert_eq!(all.len(), ROWS * (64 / 3));
        assert!(all.windows(2).all(|pair| pair[1].addr() >= pair[0].addr() + 3 * BLOCK));

        assert!(HEAP.return_to_reserve(all[30], layout) && !HEAP.return_to_reserve(&mut 0, layout));
        assert_eq!([take(), take()], [Some(all[30]), None]);
        assert!(HEAP.take_from_reserve(Layout::array::<u8>(ROW + 1).unwrap()).is_null());
    }
}
