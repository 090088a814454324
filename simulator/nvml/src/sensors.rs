//! A card's utilisation, and its temperature and power, which rise linearly with the utilisation.

use aliquot_simulator::abi::Out;

use crate::error::{Error, Result};
use crate::export::machine;
use crate::handle::Device;

// Each pair has the value for an idle card, and then for one that is always busy.
const CELSIUS: (u32, u32) = (30, 75);
const MILLIWATTS: (u32, u32) = (50_000, 300_000);

/// Interpolates between an idle and a busy value by the card's present utilisation.
fn at_present_load(device: Device, (idle, busy): (u32, u32)) -> Result<u32> {
    let card = device.card()?;
    Ok(idle + (busy - idle) * machine()?.session().utilisation(card) / 100)
}

exports! {
    fn nvmlDeviceGetUtilizationRates (device: Device, gpu_and_memory: Out<[u32; 2]>) {
        let percent = at_present_load(device, (0, 100))?;
        if machine()?.settings().mig {
            return Err(Error::NotSupported);
        }
        Ok(gpu_and_memory.set([percent, 0])?)
    }

    // A card has only one sensor, whose number is 0.
    fn nvmlDeviceGetTemperature (device: Device, sensor: u32, celsius: Out<u32>) {
        if sensor != 0 {
            return Err(Error::InvalidArgument);
        }
        Ok(celsius.set(at_present_load(device, CELSIUS)?)?)
    }

    fn nvmlDeviceGetPowerUsage (device: Device, milliwatts: Out<u32>) {
        Ok(milliwatts.set(at_present_load(device, MILLIWATTS)?)?)
    }
}
