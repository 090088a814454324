//! Hooks for CUDA arrays and mipmaps. The functions without `_v2` predate CUDA 3.2, and take 32-bit sizes.

use super::declare::{Real, hooks};
use super::pointer::Pointer;
use crate::base::driver::cuda::{self, ArrayShape, FlatShape};
use crate::base::outcome::Outcome;
use crate::ops::memory::arrays;

hooks! { CUDA:
    fn cuArrayCreate(array: Pointer<u64>, shape: Pointer<FlatShape<u32>>) =
        |real| create(real, array, as_3d(shape.input()?));
    fn cuArrayCreate_v2(array: Pointer<u64>, shape: Pointer<FlatShape<u64>>) =
        |real| create(real, array, as_3d(shape.input()?));

    fn cuArray3DCreate(array: Pointer<u64>, shape: Pointer<ArrayShape<u32>>) =
        |real| create(real, array, shape.input()?);
    fn cuArray3DCreate_v2(array: Pointer<u64>, shape: Pointer<ArrayShape<u64>>) =
        |real| create(real, array, shape.input()?);

    fn cuMipmappedArrayCreate(array: Pointer<u64>, shape: Pointer<ArrayShape<u64>>, levels: u32) =
        |real| arrays::create(shape.input()?, levels, || real.call_and_read(array), cuda::destroy_mipmap);

    fn cuArrayDestroy | cuMipmappedArrayDestroy(array: u64) = |real| arrays::destroy(array, || real.call());
}

fn create<Side: Copy + Into<u64>>(real: Real, array: Pointer<u64>, shape: ArrayShape<Side>) -> Outcome {
    let ArrayShape { extent, format, channels, flags } = shape;
    let shape = ArrayShape { extent: extent.map(Into::into), format, channels, flags };
    arrays::create(shape, 1, || real.call_and_read(array), cuda::destroy_array)
}

/// Describes a flat array as a three-dimensional one with no depth.
fn as_3d<Side: Default>(
    FlatShape { extent: [width, height], format, channels }: FlatShape<Side>,
) -> ArrayShape<Side> {
    ArrayShape { extent: [width, height, Side::default()], format, channels, flags: 0 }
}
