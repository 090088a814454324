//! Finding cards, and questions about their names, addresses and memory.

use std::ffi::c_char;

use aliquot_simulator::CardIdentity;
use aliquot_simulator::abi::{In, Out, text_array};

use crate::error::{Error, Result};
use crate::export::machine;
use crate::handle::Device;
use crate::reply::{require_version, struct_version, write_text};

const NVIDIA_PCI_VENDOR: u32 = 0x10de;
const COMPUTE_MODE_DEFAULT: u32 = 0;

/// Mirrors `nvmlMemory_t`, in which `used` includes what the driver reserves.
#[repr(C)]
struct Memory {
    total: u64,
    free: u64,
    used: u64,
}

/// Mirrors `nvmlMemory_v2_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct MemoryV2 {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

/// Mirrors `nvmlPciInfo_t`.
#[repr(C)]
struct PciInfo {
    short_bus_id: [u8; 16],
    domain: u32,
    bus: u32,
    device: u32,
    device_and_vendor: u32,
    subsystem: u32,
    bus_id: [u8; 32],
}

fn memory_of(device: Device) -> Result<MemoryV2> {
    let (card, machine) = (device.readable_card()?, machine()?);
    let total = machine.settings().cards_mib[card] << 20;
    let reserved = machine.settings().reserved_mib << 20;
    let free = machine.session().free_memory(card);
    Ok(MemoryV2 {
        version: struct_version::<MemoryV2>(2),
        total,
        reserved,
        free,
        used: total - reserved - free,
    })
}

exports! {
    fn nvmlDeviceGetCount | nvmlDeviceGetCount_v2 (count: Out<u32>) {
        Ok(count.set(machine()?.visible_cards().len() as u32)?)
    }

    fn nvmlDeviceGetHandleByIndex | nvmlDeviceGetHandleByIndex_v2 (index: u32, device: Out<Device>) {
        let card = machine()?.visible_cards().get(index as usize).ok_or(Error::InvalidArgument)?;
        let handle = Device::of_card(*card);
        handle.reply(device, handle)
    }

    fn nvmlDeviceGetHandleByUUID (uuid: In<c_char>, device: Out<Device>) {
        let uuid = uuid.text()?;
        if machine()?.settings().mig && let Ok(parent) = Device::find(|card| card.instance_uuid_text() == uuid) {
            return Ok(device.set(Device::of_instance(parent.card()?))?);
        }
        Ok(device.set(Device::find(|card| card.uuid_text() == uuid)?)?)
    }

    fn nvmlDeviceGetHandleByPciBusId_v2 (id: In<c_char>, device: Out<Device>) {
        let id = id.text()?.to_uppercase();
        Ok(device.set(Device::find(|card| id.ends_with(&card.bus_id()))?)?)
    }

    fn nvmlDeviceGetIndex (device: Device, index: Out<u32>) {
        let card = device.card()?;
        Ok(index.set(machine()?.visible_cards().partition_point(|&other| other < card) as u32)?)
    }

    fn nvmlDeviceGetMinorNumber (device: Device, minor: Out<u32>) { Ok(minor.set(device.card()? as u32)?) }

    fn nvmlDeviceGetName (device: Device, name: Out<c_char>, capacity: u32) {
        write_text(name, capacity, &machine()?.settings().model(device.card()?))
    }

    fn nvmlDeviceGetUUID (device: Device, uuid: Out<c_char>, capacity: u32) {
        let card = device.identity()?;
        let text = if device.is_instance() { card.instance_uuid_text() } else { card.uuid_text() };
        write_text(uuid, capacity, &text)
    }

    fn nvmlDeviceGetPciInfo_v3 (device: Device, info: Out<PciInfo>) {
        let card = device.identity()?;
        Ok(info.set(PciInfo {
            short_bus_id: text_array(&card.bus_id()),
            domain: 0,
            bus: card.bus(),
            device: 0,
            device_and_vendor: NVIDIA_PCI_VENDOR,
            subsystem: 0,
            bus_id: text_array(&format!("0000{}", card.bus_id())),
        })?)
    }

    fn nvmlDeviceGetCudaComputeCapability (device: Device, major: Out<i32>, minor: Out<i32>) {
        device.reply(major, CardIdentity::CAPABILITY.0)?;
        device.reply(minor, CardIdentity::CAPABILITY.1)
    }

    fn nvmlDeviceGetComputeMode (device: Device, mode: Out<u32>) {
        device.reply(mode, COMPUTE_MODE_DEFAULT)
    }

    fn nvmlDeviceGetMemoryInfo (device: Device, memory: Out<Memory>) {
        let MemoryV2 { total, free, .. } = memory_of(device)?;
        Ok(memory.set(Memory { total, free, used: total - free })?)
    }

    fn nvmlDeviceGetMemoryInfo_v2 (device: Device, memory: Out<MemoryV2>) {
        require_version::<MemoryV2>(memory.get()?.version, 2)?;
        Ok(memory.set(memory_of(device)?)?)
    }
}
