//! The machine's cards, as NVML shows them.

use std::path::Path;

use aliquot_share::Bytes;
use aliquot_share::status::CardStatus;
use anyhow::{Result, anyhow};
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use crate::host::home::Home;
use crate::host::process::Process;

const LIBRARY: &str = "libnvidia-ml.so.1";

pub struct Cards(Nvml);

pub struct Card {
    /// With nothing allotted.
    pub status: CardStatus,
    /// What a new allocation could have.
    pub free: Bytes,
    pub processes: Vec<(Process, Bytes)>,
}

/// The NVML that the loader finds.
pub fn nvml() -> Result<Nvml> {
    load(LIBRARY.as_ref())
}

fn load(library: &Path) -> Result<Nvml> {
    Nvml::builder().lib_path(library.as_ref()).init().map_err(|error| match error {
        NvmlError::LibloadingError(_) => anyhow!("no working NVIDIA driver ({LIBRARY} is missing)"),
        other => anyhow!("no working NVIDIA driver ({other})"),
    })
}

impl Cards {
    /// The caller has started no thread yet.
    pub fn open(simulated_machine: Option<&Path>) -> Result<Self> {
        let Some(machine) = simulated_machine else { return nvml().map(Self) };
        // SAFETY: there is no other thread to read the environment.
        unsafe { std::env::set_var(aliquot_simulator::DIR_VARIABLE, machine) };
        load(&Home::open()?.simulated_driver()?.join(LIBRARY)).map(Self)
    }

    /// Those that answer.
    pub fn read(&self) -> Result<Vec<Card>> {
        let card = |index| read(&self.0.device_by_index(index).ok()?, index);
        Ok((0..self.0.device_count()?).filter_map(card).collect())
    }
}

fn read(device: &Device, index: u32) -> Option<Card> {
    let memory = device.memory_info().ok()?;
    let status = CardStatus {
        uuid: device.uuid().ok()?.parse().ok()?,
        index,
        model: device.name().unwrap_or_default(),
        total: Bytes(memory.total),
        used: Bytes(memory.used),
        allotted: Bytes(0),
        allotted_cores: 0.0,
        utilisation: device.utilization_rates().ok().map(|rates| rates.gpu),
        temperature: device.temperature(TemperatureSensor::Gpu).ok(),
        power_watts: device.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1000.0),
    };
    let listed = device.running_compute_processes_v2().or_else(|_| device.running_compute_processes());
    let processes =
        listed.unwrap_or_default().into_iter().filter_map(|process| match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => Some((Process(process.pid), Bytes(bytes))),
            UsedGpuMemory::Unavailable => None,
        });
    Some(Card { status, free: Bytes(memory.free), processes: processes.collect() })
}
