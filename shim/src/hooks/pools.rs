//! Hooks for stream-ordered allocations, and for the pools that they come from.

use aliquot_share::Bytes;

use super::declare::hooks;
use super::pointer::Pointer;
use crate::base::driver::cuda::{self, Device, Location, Placement, PoolHandle, PoolProperties, Stream};
use crate::ops::memory::imports::{self, Lifetime};
use crate::ops::memory::{free, pools};

hooks! { CUDA:
    fn cuMemAllocAsync | cuMemAllocAsync_ptsz(address: Pointer<u64>, bytes: u64, stream: Stream) =
        |real| pools::allocate(Bytes(bytes), None, real.resolve(stream), || real.call_and_read(address));

    fn cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz(
        address: Pointer<u64>, bytes: u64, pool: PoolHandle, stream: Stream,
    ) = |real| pools::allocate(Bytes(bytes), Some(pool), real.resolve(stream), || real.call_and_read(address));

    fn cuMemFreeAsync | cuMemFreeAsync_ptsz(address: u64, stream: Stream) =
        |real| free::free_async(address, real.resolve(stream), || real.call());

    fn cuMemPoolImportPointer(address: Pointer<u64>, pool: PoolHandle, shared: usize) =
        |real| imports::open(Lifetime::Process, || real.call_and_read(address)).map(drop);

    fn cuMemPoolCreate(pool: Pointer<PoolHandle>, properties: Pointer<PoolProperties>) =
        |real| pools::register(properties.input()?.start, || real.call_and_read(pool));

    fn cuDeviceGetDefaultMemPool | cuDeviceGetMemPool(pool: Pointer<PoolHandle>, device: Device) = |real| {
        let location = Location { kind: cuda::ON_DEVICE, id: device.0 };
        pools::register(Placement::new(cuda::PINNED, location), || real.call_and_read(pool))
    };

    fn cuMemGetDefaultMemPool | cuMemGetMemPool(pool: Pointer<PoolHandle>, location: Pointer<Location>, kind: u32) =
        |real| pools::register(Placement::new(kind, location.input()?), || real.call_and_read(pool));

    fn cuMemPoolDestroy(pool: PoolHandle) = |real| pools::destroy(pool, || real.call());
    fn cuMemPoolTrimTo(pool: PoolHandle, bytes: u64) = |real| pools::trim(|| real.call());
    fn cuDeviceGraphMemTrim(device: Device) = |real| pools::trim(|| real.call());
}
