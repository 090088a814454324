//! Finding cards, and their names and memory.

use std::ffi::c_char;

use aliquot_simulator::abi::{In, Out, text_array};
use aliquot_simulator::{CardIdentity, Condition};

use crate::export::{Error, Result, machine};
use crate::system::answer_text;

const FIRST_HANDLE: usize = 0x2000_0000;
const FIRST_INSTANCE_HANDLE: usize = 0x3000_0000;
const MEMORY_V2_VERSION: u32 = size_of::<MemoryV2>() as u32 | 2 << 24;

/// `nvmlDevice_t`.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Device(usize);

impl Device {
    pub fn of_card(card: usize) -> Self {
        Self(FIRST_HANDLE + card)
    }

    pub fn of_instance(card: usize) -> Self {
        Self(FIRST_INSTANCE_HANDLE + card)
    }

    pub fn is_instance(self) -> bool {
        self.0 >= FIRST_INSTANCE_HANDLE
    }

    /// The card's index in the machine.
    pub fn card(self) -> Result<usize> {
        let machine = machine()?;
        let first =
            if self.is_instance() && machine.settings().mig { FIRST_INSTANCE_HANDLE } else { FIRST_HANDLE };
        let card = self.0.checked_sub(first).filter(|card| machine.visible_cards().contains(card));
        let card = card.ok_or(Error::InvalidArgument)?;
        if machine.condition(card) == Condition::Lost { Err(Error::GpuIsLost) } else { Ok(card) }
    }

    /// The same, for a question about memory or processes. In MIG mode, those must name the instance.
    pub fn readable_card(self) -> Result<usize> {
        let card = self.card()?;
        if machine()?.settings().mig && !self.is_instance() { Err(Error::NoPermission) } else { Ok(card) }
    }

    fn identity(self) -> Result<CardIdentity> {
        self.card().map(CardIdentity)
    }

    fn find(matches: impl Fn(CardIdentity) -> bool) -> Result<Self> {
        let card = machine()?.visible_cards().iter().find(|&&card| matches(CardIdentity(card)));
        Self::of_card(*card.ok_or(Error::NotFound)?).card().map(Self::of_card)
    }

    fn memory(self) -> Result<MemoryV2> {
        let (card, machine) = (self.readable_card()?, machine()?);
        let (total, reserved) =
            (machine.settings().cards_mib[card] << 20, machine.settings().reserved_mib << 20);
        let free = machine.session().free_memory(card);
        Ok(MemoryV2 { version: MEMORY_V2_VERSION, total, reserved, free, used: total - reserved - free })
    }

    /// Answers with a value that is the same for every card.
    pub fn answer<T>(self, answer: Out<T>, value: T) -> Result {
        self.card()?;
        Ok(answer.set(value)?)
    }
}

#[repr(C)]
struct Memory {
    total: u64,
    free: u64,
    used: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct MemoryV2 {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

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

exports! {
    fn nvmlDeviceGetCount | nvmlDeviceGetCount_v2 (count: Out<u32>) {
        Ok(count.set(machine()?.visible_cards().len() as u32)?)
    }

    fn nvmlDeviceGetHandleByIndex | nvmlDeviceGetHandleByIndex_v2 (index: u32, device: Out<Device>) {
        let handle = Device::of_card(*machine()?.visible_cards().get(index as usize).ok_or(Error::InvalidArgument)?);
        handle.answer(device, handle)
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
        answer_text(name, capacity, &machine()?.settings().model(device.card()?))
    }

    fn nvmlDeviceGetUUID (device: Device, uuid: Out<c_char>, capacity: u32) {
        let card = device.identity()?;
        answer_text(uuid, capacity, &if device.is_instance() { card.instance_uuid_text() } else { card.uuid_text() })
    }

    fn nvmlDeviceGetPciInfo_v3 (device: Device, info: Out<PciInfo>) {
        let card = device.identity()?;
        Ok(info.set(PciInfo {
            short_bus_id: text_array(&card.bus_id()),
            domain: 0,
            bus: card.bus(),
            device: 0,
            device_and_vendor: 0x10de,
            subsystem: 0,
            bus_id: text_array(&format!("0000{}", card.bus_id())),
        })?)
    }

    fn nvmlDeviceGetCudaComputeCapability (device: Device, major: Out<i32>, minor: Out<i32>) {
        device.answer(major, CardIdentity::CAPABILITY.0)?;
        device.answer(minor, CardIdentity::CAPABILITY.1)
    }

    // The default mode.
    fn nvmlDeviceGetComputeMode (device: Device, answer: Out<u32>) {
        device.answer(answer, 0)
    }

    fn nvmlDeviceGetMemoryInfo (device: Device, memory: Out<Memory>) {
        let MemoryV2 { total, free, .. } = device.memory()?;
        Ok(memory.set(Memory { total, free, used: total - free })?)
    }

    fn nvmlDeviceGetMemoryInfo_v2 (device: Device, memory: Out<MemoryV2>) {
        if memory.get()?.version != MEMORY_V2_VERSION {
            return Err(Error::ArgumentVersionMismatch);
        }
        Ok(memory.set(device.memory()?)?)
    }
}
