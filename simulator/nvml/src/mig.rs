//! Questions about Multi-Instance GPU (MIG) mode. With the `mig` setting, each card has exactly one instance.

use aliquot_simulator::Condition;
use aliquot_simulator::abi::Out;

use crate::error::Error;
use crate::export::machine;
use crate::handle::Device;

exports! {
    fn nvmlDeviceGetMigMode (device: Device, current: Out<u32>, pending: Out<u32>) {
        let (card, machine) = (device.card()?, machine()?);
        let is_enabled = machine.settings().mig || machine.condition(card) == Condition::Mig;
        current.set(is_enabled.into())?;
        Ok(pending.set(is_enabled.into())?)
    }

    fn nvmlDeviceIsMigDeviceHandle (device: Device, is_instance: Out<u32>) {
        device.reply(is_instance, device.is_instance().into())
    }

    fn nvmlDeviceGetMaxMigDeviceCount (device: Device, count: Out<u32>) {
        device.reply(count, machine()?.settings().mig.into())
    }

    fn nvmlDeviceGetMigDeviceHandleByIndex (device: Device, index: u32, instance: Out<Device>) {
        let card = device.card()?;
        if index > 0 || !machine()?.settings().mig {
            return Err(Error::NotFound);
        }
        Ok(instance.set(Device::of_instance(card))?)
    }

    fn nvmlDeviceGetDeviceHandleFromMigDeviceHandle (instance: Device, device: Out<Device>) {
        if !instance.is_instance() {
            return Err(Error::InvalidArgument);
        }
        Ok(device.set(Device::of_card(instance.card()?))?)
    }
}
