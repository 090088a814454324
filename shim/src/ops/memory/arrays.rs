//! CUDA arrays and mipmaps. The size of their elements is reserved first, and the driver's padding is measured.

use aliquot_share::Bytes;

use crate::base::driver::cuda::{self, ArrayShape};
use crate::base::outcome::{Outcome, Stop};
use crate::base::status::Status;
use crate::ops::accounting::measure::{self, Measurement};
use crate::ops::accounting::reserve;
use crate::ops::context;
use crate::ops::startup::tenant;
use crate::state::memory::allocations::{Item, PAGE, whole_pages};

const WHAT: &str = "an array";

/// Returns the bits in one element, or a lower bound. The numbers are values of `CUarray_format`.
fn element_bits(shape: ArrayShape<u64>) -> u64 {
    let channels = u64::from(shape.channels.clamp(1, 4));
    match shape.format {
        0x01 | 0x08 | 0xc0..=0xc2 | 0xc6..=0xc8 => 8 * channels,
        0x02 | 0x09 | 0x10 | 0xc3..=0xc5 | 0xc9..=0xcb => 16 * channels,
        0x03 | 0x0a | 0x20 => 32 * channels,
        // The smallest of the block-compressed and video formats has this many.
        _ => 4,
    }
}

/// Returns the size of all the elements. Sparse and deferred arrays have none until blocks are mapped into them.
fn unpadded_size(shape: ArrayShape<u64>, levels: u32) -> Bytes {
    if shape.flags & (cuda::ARRAY_SPARSE | cuda::ARRAY_DEFERRED) != 0 {
        return Bytes(0);
    }
    let has_layers = shape.flags & (cuda::ARRAY_LAYERED | cuda::ARRAY_CUBEMAP) != 0;
    let (sides, layers) = shape.extent.split_at(if has_layers { 2 } else { 3 });
    let level_bits = |level: u32| {
        let sides = sides.iter().map(|side| side >> level).chain(layers.iter().copied());
        sides.fold(element_bits(shape), |bits, side| bits.saturating_mul(side.max(1)))
    };
    let most_levels = sides.iter().fold(1, |longest, &side| side.max(longest)).ilog2() + 1;
    Bytes((0..levels.clamp(1, most_levels)).map(level_bits).fold(0, u64::saturating_add) / 8)
}

/// Runs a call that creates an array with `levels` mipmap levels. If it does not fit under the cap, `undo` destroys it.
pub fn create(
    shape: ArrayShape<u64>,
    levels: u32,
    create: impl FnOnce() -> Outcome<u64>,
    undo: fn(u64) -> Result<(), Status>,
) -> Outcome {
    let (account, owner) = context::current_account(tenant()?)?;
    let size = unpadded_size(shape, levels);
    // A small array may fit in a page that is already counted.
    let least = if size.0 < PAGE { Bytes(0) } else { size };
    let reservation = reserve::between(account, WHAT, size, whole_pages(size), |_| least)?;
    let measurement = Measurement::start(account, Some(owner));

    let array = create()?;
    reservation
        .commit_measured(measurement, |allocations| allocations.set(Item::Array(array), least, Some(owner)))
        .or_else(|overdraft| overdraft.undo(WHAT, || destroy(array, || undo(array).map_err(Stop::Fail))))
}

/// Runs a call that destroys an array or a mipmap.
pub fn destroy(array: u64, destroy: impl FnOnce() -> Outcome) -> Outcome {
    let (tenant, item) = (tenant()?, Item::Array(array));
    let account = tenant.accounts().find(|account| account.read(|held| held.size_of(item).is_some()));
    let owner = context::current_id(tenant);
    measure::release(account.ok_or(Stop::Bypass)?, owner, destroy, |allocations| allocations.remove(item))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn levels_halve_every_side_but_not_the_layers() {
        let size = |extent, flags, levels| {
            unpadded_size(ArrayShape { extent, format: 0x20, channels: 2, flags }, levels).0
        };
        assert_eq!(size([4, 0, 0], 0, 1), 8 * 4);
        assert_eq!(size([4, 2, 4], 0, 99), 8 * (32 + 4 + 1));
        assert_eq!(size([4, 4, 100], cuda::ARRAY_LAYERED, 99), 8 * 100 * (16 + 4 + 1));
        assert_eq!(size([4, 4, 4], cuda::ARRAY_SPARSE, 1), 0);
        assert_eq!(size([u64::MAX; 3], 0, 1), u64::MAX / 8);
    }
}
