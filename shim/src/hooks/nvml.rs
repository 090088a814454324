//! Hooks for NVML's documented queries of memory, processes and utilisation. `ops::view` decides what a tenant sees,
//! and this module handles NVML's conventions for buffers and counts.

use super::declare::{Real, hooks};
use super::pointer::Pointer;
use crate::base::driver::nvml::{
    self, DetailList, Device, Memory, MemoryV2, ProcessV1, ProcessV2, Sample, SampleList, Utilization,
};
use crate::base::outcome::{Outcome, Stop};
use crate::base::status::Status;
use crate::ops::startup::tenant;
use crate::ops::view::TenantView;
use crate::ops::view::memory::MemoryInfo;

hooks! { NVML:
    fn nvmlDeviceGetMemoryInfo(device: Device, memory: Pointer<Memory>) = |real| {
        let (view, card) = TenantView::after(device, || real.call_and_read(memory))?;
        let seen = view.memory(MemoryInfo { total: card.total, free: card.free }, device.reserved_memory());
        memory.set(Memory { total: seen.total, free: seen.free, used: seen.used });
        Ok(())
    };

    fn nvmlDeviceGetMemoryInfo_v2(device: Device, memory: Pointer<MemoryV2>) = |real| {
        let (view, card) = TenantView::after(device, || real.call_and_read(memory))?;
        let seen = view.memory(MemoryInfo { total: card.total, free: card.free }, card.reserved);
        memory.set(MemoryV2 { version: card.version, ..seen });
        Ok(())
    };

    fn nvmlDeviceGetComputeRunningProcesses | nvmlDeviceGetGraphicsRunningProcesses
        | nvmlDeviceGetMPSComputeRunningProcesses(device: Device, count: Pointer<u32>, rows: Pointer<ProcessV1>) =
        |real| list_own(real, device, count, rows, TenantView::translate_row);

    fn nvmlDeviceGetComputeRunningProcesses_v2 | nvmlDeviceGetComputeRunningProcesses_v3
        | nvmlDeviceGetGraphicsRunningProcesses_v2 | nvmlDeviceGetGraphicsRunningProcesses_v3
        | nvmlDeviceGetMPSComputeRunningProcesses_v2 | nvmlDeviceGetMPSComputeRunningProcesses_v3
        (device: Device, count: Pointer<u32>, rows: Pointer<ProcessV2>) =
        |real| list_own(real, device, count, rows, TenantView::translate_row);

    fn nvmlDeviceGetRunningProcessDetailList(device: Device, list: Pointer<DetailList>) =
        |real| list.update(|list| list_own_details(real, device, list));

    fn nvmlDeviceGetAccountingPids(device: Device, count: Pointer<u32>, pids: Pointer<u32>) =
        |real| list_own(real, device, count, pids, TenantView::translate_pid);

    fn nvmlDeviceGetAccountingStats(device: Device, pid: u32, statistics: usize) =
        |real| accounting_statistics(real, device, pid, statistics);

    fn nvmlDeviceGetUtilizationRates(device: Device, rates: Pointer<Utilization>) = |real| {
        let (view, card) = TenantView::after(device, || real.call_and_read(rates))?;
        rates.set(Utilization { gpu: view.utilisation(card.gpu), ..card });
        Ok(())
    };

    fn nvmlDeviceGetProcessUtilization(device: Device, rows: Pointer<Sample>, count: Pointer<u32>, after_us: u64) = |_| {
        let (view, samples) = TenantView::after(device, || device.samples(after_us).map_err(Stop::Fail))?;
        count.update(|count| write_samples(&view.samples(&samples), count, rows))
    };

    fn nvmlDeviceGetProcessesUtilizationInfo(device: Device, list: Pointer<SampleList>) =
        |real| list.update(|list| list_own_samples(real, device, list));
}

/// Handles a function that takes a device, a count and a buffer, and shows only the tenant's rows.
fn list_own<Row: Copy + Default>(
    real: Real,
    device: Device,
    count: Pointer<u32>,
    buffer: Pointer<Row>,
    translate: impl Fn(&TenantView, &mut Row) -> bool,
) -> Outcome {
    type Function<Row> = unsafe extern "C" fn(Device, &mut u32, *mut Row) -> Status;
    // SAFETY: every such function has this signature, and `all_rows` passes a buffer with its true capacity.
    let query = |count: &mut u32, rows| unsafe {
        std::mem::transmute::<usize, Function<Row>>(real.address)(device, count, rows).into_result()
    };
    count.update(|count| write_rows(&own_rows(device, query, translate)?, count, buffer))
}

fn list_own_details(real: Real, device: Device, list: &mut DetailList) -> Outcome {
    require_version_1::<DetailList>(list.version)?;
    let query = |count: &mut u32, rows| {
        let mut own_list = DetailList { count: *count, rows, ..*list };
        let outcome = call_with_list(real, device, &mut own_list);
        *count = own_list.count;
        outcome
    };
    let rows = own_rows(device, query, TenantView::translate_row)?;
    write_rows(&rows, &mut list.count, Pointer::from_field(list.rows))
}

fn list_own_samples(real: Real, device: Device, list: &mut SampleList) -> Outcome {
    require_version_1::<SampleList>(list.version)?;
    let query = |count: &mut u32, rows| {
        let mut own_list = SampleList { count: *count, rows, ..*list };
        let outcome = call_with_list(real, device, &mut own_list);
        *count = own_list.count;
        outcome
    };
    let (view, samples) = TenantView::after(device, || nvml::all_rows(query).map_err(Stop::Fail))?;
    write_samples(&view.samples(&samples), &mut list.count, Pointer::from_field(list.rows))
}

fn accounting_statistics(real: Real, device: Device, pid: u32, statistics: usize) -> Outcome {
    type Function = unsafe extern "C" fn(Device, u32, usize) -> Status;
    let (view, ()) = TenantView::after(device, || Ok(()))?;
    // No process has PID 0, so a question about another tenant's process gets the driver's "not found".
    let driver_pid = view.driver_pid(pid).unwrap_or(0);
    // SAFETY: these are the program's own arguments, except for the PID.
    let status =
        unsafe { std::mem::transmute::<usize, Function>(real.address)(device, driver_pid, statistics) };
    status.into_result().map_err(Stop::Fail)
}

/// Returns the tenant's rows of a list. The whole list is read into the shim's own buffer, so that no other tenant's
/// row ever reaches the program's.
fn own_rows<Row: Clone + Default>(
    device: Device,
    query: impl FnMut(&mut u32, *mut Row) -> Result<(), Status>,
    translate: impl Fn(&TenantView, &mut Row) -> bool,
) -> Outcome<Vec<Row>> {
    let (view, mut rows) = TenantView::after(device, || nvml::all_rows(query).map_err(Stop::Fail))?;
    rows.retain_mut(|row| translate(&view, row));
    Ok(rows)
}

/// Calls a function that takes a device and a structure, which holds the count and the buffer.
fn call_with_list<List>(real: Real, device: Device, list: &mut List) -> Result<(), Status> {
    type Function<List> = unsafe extern "C" fn(Device, &mut List) -> Status;
    // SAFETY: every such function has this signature, and `all_rows` passes a buffer with its true capacity.
    unsafe { std::mem::transmute::<usize, Function<List>>(real.address)(device, list) }.into_result()
}

/// Refuses a tenant any later version of a structure, because the shim could not remove other tenants' rows from it.
fn require_version_1<List>(version: u32) -> Outcome {
    tenant()?;
    if version == nvml::version_1::<List>() { Ok(()) } else { Err(Stop::Fail(Status::NVML_VERSION_MISMATCH)) }
}

/// Returns a list as NVML does. `count` holds the buffer's capacity, and is always replaced with the number of rows.
/// The rows are written only if they all fit.
fn write_rows<T: Copy>(rows: &[T], count: &mut u32, buffer: Pointer<T>) -> Outcome {
    let capacity = if buffer.is_null() { 0 } else { *count as usize };
    *count = rows.len() as u32;
    if rows.len() > capacity {
        return Err(Stop::Fail(Status::NVML_INSUFFICIENT_SIZE));
    }
    buffer.set_all(rows);
    Ok(())
}

/// Returns samples as NVML does, which reports "not found" instead of an empty list.
fn write_samples<T: Copy>(samples: &[T], count: &mut u32, buffer: Pointer<T>) -> Outcome {
    if samples.is_empty() {
        return Err(Stop::Fail(Status::NVML_NOT_FOUND));
    }
    write_rows(samples, count, buffer)
}
