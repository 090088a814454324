//! Finds where a card is in its machine, from NVML's answers and sysfs. Dra mode publishes the location as
//! device attributes, and `inject` uses it to find the card's device file.

use std::fs;
use std::path::Path;

/// Says how the host numbers a card and how the card is connected. A field is `None` if it is unknown.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Location {
    /// `nvidia-smi` lists the card under this index.
    pub index: u32,
    /// The minor number is the N in the card's device file, `/dev/nvidiaN`.
    pub minor: Option<u32>,
    /// The address has Linux's format, such as `0000:3b:00.0`.
    pub pci_address: Option<String>,
    /// The root complex has its name in sysfs, such as `pci0000:3a`.
    pub pcie_root: Option<String>,
    pub numa_node: Option<u32>,
}

impl Location {
    /// Looks up a card in sysfs by the PCI bus ID that NVML reports.
    pub fn find(index: u32, minor: Option<u32>, bus_id: Option<String>) -> Self {
        Self::find_under(Path::new("/sys/bus/pci/devices"), index, minor, bus_id)
    }

    fn find_under(devices_dir: &Path, index: u32, minor: Option<u32>, bus_id: Option<String>) -> Self {
        let pci_address = bus_id.as_deref().and_then(pci_address);
        let device_dir = pci_address.as_ref().map(|address| devices_dir.join(address));
        Self {
            index,
            minor,
            pci_address,
            pcie_root: device_dir.as_deref().and_then(pcie_root),
            numa_node: device_dir.as_deref().and_then(numa_node),
        }
    }
}

/// Converts NVML's bus ID to Linux's address. NVML pads the domain to eight digits, and Linux to four.
fn pci_address(bus_id: &str) -> Option<String> {
    let (domain, rest) = bus_id.split_once(':')?;
    Some(format!("{:04x}:{}", u32::from_str_radix(domain, 16).ok()?, rest.to_lowercase()))
}

/// Returns a device's root complex. The device's folder is a link to a path that passes through the root.
fn pcie_root(device_dir: &Path) -> Option<String> {
    let target = fs::read_link(device_dir).ok()?;
    target.iter().filter_map(|part| part.to_str()).find(|part| part.starts_with("pci")).map(str::to_owned)
}

/// Returns a device's NUMA node. A machine with a single node reports -1, which gives `None`.
fn numa_node(device_dir: &Path) -> Option<u32> {
    fs::read_to_string(device_dir.join("numa_node")).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pcie_root_and_the_numa_node_come_from_sysfs() {
        let sys = tempfile::tempdir().unwrap();
        let device = "pci0000:3a/0000:3a:00.0/0000:3b:00.0";
        fs::create_dir_all(sys.path().join(device)).unwrap();
        fs::write(sys.path().join(device).join("numa_node"), "1\n").unwrap();
        std::os::unix::fs::symlink(device, sys.path().join("0000:3b:00.0")).unwrap();

        let location = Location::find_under(sys.path(), 0, None, Some("00000000:3B:00.0".into()));

        assert_eq!(location.pci_address.as_deref(), Some("0000:3b:00.0"));
        assert_eq!((location.pcie_root.as_deref(), location.numa_node), (Some("pci0000:3a"), Some(1)));
    }
}
