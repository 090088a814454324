//! Where a card is in its machine.

use std::fs;
use std::path::Path;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Place {
    /// As `nvidia-smi` numbers it.
    pub index: u32,
    /// The N of `/dev/nvidiaN`.
    pub minor: Option<u32>,
    pub pci_address: Option<String>,
    pub pcie_root: Option<String>,
    pub numa_node: Option<u32>,
}

impl Place {
    pub fn find(index: u32, minor: Option<u32>, bus_id: Option<String>) -> Self {
        Self::find_under(Path::new("/sys/bus/pci/devices"), index, minor, bus_id)
    }

    fn find_under(devices: &Path, index: u32, minor: Option<u32>, bus_id: Option<String>) -> Self {
        // NVML pads the domain to eight digits, and Linux to four.
        let address = |id: String| {
            let (domain, rest) = id.split_once(':')?;
            Some(format!("{:04x}:{}", u32::from_str_radix(domain, 16).ok()?, rest.to_lowercase()))
        };
        let pci_address = bus_id.and_then(address);
        let device = pci_address.as_ref().map(|address| devices.join(address));
        let root = |device: &Path| {
            let link = fs::read_link(device).ok()?;
            link.iter()
                .filter_map(|part| part.to_str())
                .find(|part| part.starts_with("pci"))
                .map(str::to_owned)
        };
        // A machine with one node says -1.
        let node = |device: &Path| fs::read_to_string(device.join("numa_node")).ok()?.trim().parse().ok();
        let (pcie_root, numa_node) = (device.as_deref().and_then(root), device.as_deref().and_then(node));
        Self { index, minor, pci_address, pcie_root, numa_node }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_root_and_the_node_come_from_sysfs() {
        let sys = tempfile::tempdir().unwrap();
        let device = "pci0000:3a/0000:3a:00.0/0000:3b:00.0";
        fs::create_dir_all(sys.path().join(device)).unwrap();
        fs::write(sys.path().join(device).join("numa_node"), "1\n").unwrap();
        std::os::unix::fs::symlink(device, sys.path().join("0000:3b:00.0")).unwrap();

        let place = Place::find_under(sys.path(), 0, None, Some("00000000:3B:00.0".into()));

        assert_eq!(place.pci_address.as_deref(), Some("0000:3b:00.0"));
        assert_eq!((place.pcie_root.as_deref(), place.numa_node), (Some("pci0000:3a"), Some(1)));
    }
}
