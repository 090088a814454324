//! A card's load, and the heat and the power that follow it in a straight line.

use aliquot_simulator::abi::Out;

use crate::device::Device;
use crate::export::{Error, Result, machine};

/// When idle, and when always busy.
const CELSIUS: (u32, u32) = (30, 75);
const MILLIWATTS: (u32, u32) = (50_000, 300_000);

fn following_load(device: Device, (idle, busy): (u32, u32)) -> Result<u32> {
    let card = device.card()?;
    Ok(idle + (busy - idle) * machine()?.session().utilisation(card) / 100)
}

exports! {
    fn nvmlDeviceGetUtilizationRates (device: Device, gpu_and_memory: Out<[u32; 2]>) {
        let percent = following_load(device, (0, 100))?;
        if machine()?.settings().mig {
            return Err(Error::NotSupported);
        }
        Ok(gpu_and_memory.set([percent, 0])?)
    }

    // There is one sensor, number 0.
    fn nvmlDeviceGetTemperature (device: Device, sensor: u32, celsius: Out<u32>) {
        if sensor != 0 {
            return Err(Error::InvalidArgument);
        }
        Ok(celsius.set(following_load(device, CELSIUS)?)?)
    }

    fn nvmlDeviceGetPowerUsage (device: Device, milliwatts: Out<u32>) {
        Ok(milliwatts.set(following_load(device, MILLIWATTS)?)?)
    }
}
