//! Hooks for linear memory, for sharing it between processes, and for asking how much memory the card has.
//!
//! Where a function has a `_v2`, the plain name predates CUDA 3.2 and takes 32-bit sizes and addresses.

use aliquot_share::Bytes;

use super::declare::{Real, hooks};
use super::pointer::Pointer;
use crate::base::driver::cuda::{Device, IpcHandle, Location, Stream};
use crate::base::outcome::Outcome;
use crate::ops::memory::imports::{self, Lifetime};
use crate::ops::memory::linear::{self, Kind};
use crate::ops::memory::{free, pageable};
use crate::ops::view;
use crate::ops::view::memory::MemoryInfo;

hooks! { CUDA:
    fn cuMemAlloc(address: Pointer<u32>, bytes: u32) = |real| allocate(real, address, bytes, Kind::Device);
    #[unshielded]
    fn cuMemAlloc_v2(address: Pointer<u64>, bytes: u64) = |real| allocate(real, address, bytes, Kind::Device);
    fn cuMemAllocManaged(address: Pointer<u64>, bytes: u64, flags: u32) =
        |real| allocate(real, address, bytes, Kind::Managed);

    fn cuMemAllocPitch(address: Pointer<u32>, pitch: Pointer<u32>, width: u32, height: u32, element: u32) =
        |real| allocate_pitched(real, address, pitch, width, height);
    fn cuMemAllocPitch_v2(address: Pointer<u64>, pitch: Pointer<u64>, width: u64, height: u64, element: u32) =
        |real| allocate_pitched(real, address, pitch, width, height);

    fn cuMemFree(address: u32) = |real| free::free(address.into(), || real.call());
    #[unshielded]
    fn cuMemFree_v2(address: u64) = |real| free::free(address, || real.call());

    fn cuIpcOpenMemHandle | cuIpcOpenMemHandle_v2(address: Pointer<u64>, handle: IpcHandle, flags: u32) =
        |real| imports::open(Lifetime::Context, || real.call_and_read(address)).map(drop);
    fn cuIpcCloseMemHandle(address: u64) = |real| imports::close(address, || real.call());

    fn cuMemPrefetchAsync | cuMemPrefetchAsync_ptsz(address: u64, bytes: u64, to: Device, stream: Stream) =
        |real| pageable::prefetch(address, Bytes(bytes), Some(to), || real.call());
    fn cuMemPrefetchAsync_v2 | cuMemPrefetchAsync_v2_ptsz(address: u64, bytes: u64, to: Location, flags: u32, stream: Stream) =
        |real| pageable::prefetch(address, Bytes(bytes), to.device(), || real.call());

    fn cuDeviceTotalMem(total: Pointer<u32>, device: Device) = |real| total_memory(real, total, device);
    fn cuDeviceTotalMem_v2(total: Pointer<u64>, device: Device) = |real| total_memory(real, total, device);
    fn cuMemGetInfo(free: Pointer<u32>, total: Pointer<u32>) = |real| memory_info(real, free, total);
    fn cuMemGetInfo_v2(free: Pointer<u64>, total: Pointer<u64>) = |real| memory_info(real, free, total);
}

/// Every card so far pads rows to a multiple of this. It only sizes the reservation: the real pitch is charged.
const USUAL_PITCH: u64 = 512;

/// Marks the types of a size or a device address: `u32` in the oldest API, and `u64` since.
trait Size: Copy + Into<u64> + TryFrom<u64> {}
impl Size for u32 {}
impl Size for u64 {}

#[inline(always)]
fn allocate<S: Size>(real: Real, address: Pointer<S>, bytes: S, kind: Kind) -> Outcome {
    let size = Bytes(bytes.into());
    linear::allocate(size, kind, || Ok((real.call_and_read(address)?.into(), size)))
}

fn allocate_pitched<S: Size>(
    real: Real,
    address: Pointer<S>,
    pitch: Pointer<S>,
    width: S,
    height: S,
) -> Outcome {
    let size = |pitch: u64| Bytes(pitch.saturating_mul(height.into()));
    let expected = size(width.into().div_ceil(USUAL_PITCH).saturating_mul(USUAL_PITCH));
    linear::allocate(expected, Kind::Device, || {
        Ok((real.call_and_read(address)?.into(), size(pitch.output()?.into())))
    })
}

/// Overwrites a size that the driver has written. The tenant's view is never larger, so it always fits.
fn overwrite<S: Size>(output: Pointer<S>, bytes: u64) {
    if let Ok(bytes) = S::try_from(bytes) {
        output.set(bytes);
    }
}

fn total_memory<S: Size>(real: Real, total: Pointer<S>, device: Device) -> Outcome {
    view::memory::total(device, || Ok(real.call_and_read(total)?.into())).map(|seen| overwrite(total, seen))
}

fn memory_info<S: Size>(real: Real, free: Pointer<S>, total: Pointer<S>) -> Outcome {
    let read = |output: Pointer<S>| output.get().map_or(u64::MAX, Into::into);
    let seen = view::memory::total_and_free(|| {
        real.call().map(|()| MemoryInfo { total: read(total), free: read(free) })
    })?;
    overwrite(free, seen.free);
    overwrite(total, seen.total);
    Ok(())
}
