//! The page, which is the unit in which the driver takes memory from the card.

use aliquot_share::Bytes;

/// The size of a page. Allocations that are smaller than a page share one.
pub const PAGE: u64 = 2 << 20;

/// Rounds a size up to whole pages, which is the most that the driver takes for an allocation of that size.
#[inline(always)]
pub fn whole_pages(size: Bytes) -> Bytes {
    Bytes(size.0.checked_next_multiple_of(PAGE).unwrap_or(u64::MAX))
}
