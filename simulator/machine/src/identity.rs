//! The versions, names and addresses by which the simulated driver and its cards identify themselves.
//! The CUDA and NVML libraries both answer from here, so that they agree.

/// The simulator reports this release of NVIDIA's driver.
pub const DRIVER_VERSION: &str = "595.45.04";
/// That driver supports this CUDA version, encoded as 1000 × major + 10 × minor.
pub const CUDA_VERSION: i32 = 13020;

/// Derives a card's identifiers from its index in the machine.
#[derive(Clone, Copy, Debug)]
pub struct CardIdentity(pub usize);

impl CardIdentity {
    /// A card has this name unless the settings give it a model.
    pub const MODEL: &str = "Simulated GPU";
    /// Every card's name starts with this, so that nobody takes it for a real card.
    pub const MODEL_PREFIX: &str = "Simulated ";
    /// Every card has this compute capability, as major and minor version.
    pub const CAPABILITY: (i32, i32) = (8, 0);

    /// Returns the UUID as CUDA gives it. UUIDs differ in their first digits, because users may type a prefix.
    pub fn uuid(self) -> [u8; 16] {
        0x51d0_7c3a_94be_4f21_8a6d_03e5_b7c9_1f47_u128.wrapping_mul(self.0 as u128 + 1).to_be_bytes()
    }

    /// Returns the UUID as NVML gives it.
    pub fn uuid_text(self) -> String {
        format_uuid("GPU", self.uuid())
    }

    /// Returns the UUID of the card's MIG instance, as CUDA gives it.
    pub fn instance_uuid(self) -> [u8; 16] {
        self.uuid().map(|byte| !byte)
    }

    /// Returns the UUID of the card's MIG instance, as NVML gives it.
    pub fn instance_uuid_text(self) -> String {
        format_uuid("MIG", self.instance_uuid())
    }

    /// Returns the PCI bus number.
    pub fn bus(self) -> u32 {
        0x10 + self.0 as u32
    }

    /// Returns the PCI address, with a domain of four digits.
    pub fn bus_id(self) -> String {
        format!("0000:{:02X}:00.0", self.bus())
    }
}

fn format_uuid(kind: &str, uuid: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    format!("{kind}-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}
