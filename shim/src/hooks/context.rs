//! Hooks for creating, switching and destroying contexts.

use super::declare::hooks;
use super::pointer::Pointer;
use crate::base::driver::cuda::{ContextHandle, Device, GreenContext};
use crate::ops::compute::budget;
use crate::ops::context::{lifecycle, primary};

hooks! { CUDA:
    fn cuCtxCreate | cuCtxCreate_v2 | cuGLCtxCreate | cuGLCtxCreate_v2(
        handle: Pointer<ContextHandle>, flags: u32, device: Device,
    ) = |real| lifecycle::create(device, || real.call_and_read(handle));

    fn cuCtxCreate_v3(handle: Pointer<ContextHandle>, affinity: usize, count: i32, flags: u32, device: Device) =
        |real| lifecycle::create(device, || real.call_and_read(handle));

    fn cuCtxCreate_v4(handle: Pointer<ContextHandle>, parameters: usize, flags: u32, device: Device) =
        |real| lifecycle::create(device, || real.call_and_read(handle));

    fn cuVDPAUCtxCreate | cuVDPAUCtxCreate_v2(
        handle: Pointer<ContextHandle>, flags: u32, device: Device, video_device: u32, resolver: usize,
    ) = |real| lifecycle::create(device, || real.call_and_read(handle));

    fn cuGreenCtxCreate(green: Pointer<GreenContext>, resources: usize, device: Device, flags: u32) =
        |real| primary::create_green(device, || real.call_and_read(green));

    fn cuGreenCtxDestroy(green: GreenContext) = |real| primary::destroy_green(green, || real.call());

    fn cuCtxSetCurrent(handle: ContextHandle) =
        |real| real.call().map(|()| budget::note_context()), unless budget::is_current(handle);
    fn cuCtxPushCurrent | cuCtxPushCurrent_v2(handle: ContextHandle) =
        |real| real.call().map(|()| budget::note_context());
    fn cuCtxPopCurrent | cuCtxPopCurrent_v2(handle: usize) = |real| real.call().map(|()| budget::note_context());

    fn cuCtxDestroy | cuCtxDestroy_v2(handle: ContextHandle) =
        |real| lifecycle::destroy(handle, || real.call().map(|()| true));

    // Only the current context can be detached. If it is no longer current afterwards, the detach has destroyed it.
    fn cuCtxDetach(handle: ContextHandle) =
        |real| lifecycle::destroy(handle, || real.call().map(|()| ContextHandle::current() != Ok(Some(handle))));

    fn cuDevicePrimaryCtxRetain(handle: Pointer<ContextHandle>, device: Device) =
        |real| primary::retain(device, || real.call_and_read(handle));

    fn cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2(device: Device) =
        |real| primary::release(device, || real.call());

    fn cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2(device: Device) =
        |real| primary::reset(device, || real.call());
}
