//! Arrays and mipmapped arrays.
//!
//! NVIDIA does not document how much memory an array takes. The simulator pads arrays, so that the shim cannot
//! rely on computing the size from the dimensions.

use aliquot_simulator::abi::{In, Out};

use crate::api::memory::allocate;
use crate::base::error::{Error, Result, require};
use crate::state::driver;
use crate::state::heap::Kind;

/// With these flags, the depth counts layers, which do not shrink from one mipmap level to the next.
const LAYERED_OR_CUBEMAP: u32 = 0x05;
/// With these flags, the array has no memory of its own.
const SPARSE_OR_DEFERRED: u32 = 0xc0;
/// This bit is set in the handle of an array with no memory. Any other array's handle is its aligned address.
const NO_MEMORY_BIT: u64 = 1;
/// A row is padded to a multiple of this many bytes.
const ROW_ALIGNMENT: u64 = 512;
/// The height is padded to a multiple of this many rows.
const HEIGHT_ALIGNMENT: u64 = 64;
/// No dimension may have more elements than this.
const MAX_SIDE: u64 = 1 << 17;

/// Mirrors `CUDA_ARRAY_DESCRIPTOR`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Shape2D {
    extent: [u64; 2],
    format: u32,
    channels: u32,
}

/// Mirrors `CUDA_ARRAY3D_DESCRIPTOR`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Shape {
    extent: [u64; 3],
    format: u32,
    channels: u32,
    flags: u32,
}

/// Returns the padded size of an array with `levels` mipmap levels, or fails if the shape is invalid.
fn array_bytes(Shape { extent, format, channels, flags }: Shape, levels: u32) -> Result<u64> {
    // These values of `CUarray_format` are the unsigned, signed and floating-point types of each size.
    let channel_bytes = match format {
        0x01 | 0x08 => 1,
        0x02 | 0x09 | 0x10 => 2,
        0x03 | 0x0a | 0x20 => 4,
        _ => return Err(Error::InvalidValue),
    };
    let fits = extent[0] > 0 && extent.iter().all(|&side| side <= MAX_SIDE);
    require(fits && matches!(channels, 1 | 2 | 4), Error::InvalidValue)?;
    let level_bytes = |level: u32| {
        let [width, height, depth] = extent.map(|side| (side >> level).max(1));
        let depth = if flags & LAYERED_OR_CUBEMAP == 0 { depth } else { extent[2].max(1) };
        let row = (width * channel_bytes * u64::from(channels)).next_multiple_of(ROW_ALIGNMENT);
        row * height.next_multiple_of(HEIGHT_ALIGNMENT) * depth
    };
    let levels = levels.clamp(1, extent.into_iter().max().unwrap_or(1).ilog2() + 1);
    Ok((0..levels).map(level_bytes).sum())
}

fn create(array: Out<u64>, shape: Shape, levels: u32) -> Result {
    let bytes = array_bytes(shape, levels)?;
    if shape.flags & SPARSE_OR_DEFERRED != 0 {
        return Ok(array.set(driver::lock()?.new_handle() as u64 | NO_MEMORY_BIT)?);
    }
    allocate(array, bytes, Kind::Array)
}

exports! {
    fn cuArrayCreate_v2 @ 3020 (array: Out<u64>, shape: In<Shape2D>) {
        let Shape2D { extent: [width, height], format, channels } = shape.get()?;
        create(array, Shape { extent: [width, height, 0], format, channels, flags: 0 }, 1)
    }

    fn cuArray3DCreate_v2 @ 3020 (array: Out<u64>, shape: In<Shape>) { create(array, shape.get()?, 1) }

    fn cuMipmappedArrayCreate @ 5000 (array: Out<u64>, shape: In<Shape>, levels: u32) {
        create(array, shape.get()?, levels)
    }

    fn cuArrayDestroy @ 2000 | cuMipmappedArrayDestroy @ 5000 (array: u64) {
        if array & NO_MEMORY_BIT != 0 {
            return Ok(());
        }
        driver::lock()?.free(array).map_err(|_| Error::InvalidHandle)
    }
}
