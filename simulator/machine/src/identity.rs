//! What a simulated card calls itself.

/// The driver release that the simulator imitates.
pub const DRIVER_VERSION: &str = "595.45.04";
/// The CUDA version of that driver, as the API encodes it.
pub const CUDA_VERSION: i32 = 13020;

/// The names of the card at an index.
#[derive(Clone, Copy, Debug)]
pub struct CardIdentity(pub usize);

impl CardIdentity {
    /// The model, which says plainly what it is.
    pub const MODEL: &str = "Simulated GPU";
    /// How the name of every simulated model starts.
    pub const MODEL_PREFIX: &str = "Simulated ";
    /// The compute capability.
    pub const CAPABILITY: (i32, i32) = (8, 0);

    /// The UUID as CUDA gives it. Cards differ from the first digits, which users type as a prefix.
    pub fn uuid(self) -> [u8; 16] {
        0x51d0_7c3a_94be_4f21_8a6d_03e5_b7c9_1f47_u128.wrapping_mul(self.0 as u128 + 1).to_be_bytes()
    }

    /// The UUID as NVML gives it.
    pub fn uuid_text(self) -> String {
        spell("GPU", self.uuid())
    }

    /// The UUID of its MIG instance, as CUDA gives it.
    pub fn instance_uuid(self) -> [u8; 16] {
        self.uuid().map(|byte| !byte)
    }

    /// The same as NVML gives it.
    pub fn instance_uuid_text(self) -> String {
        spell("MIG", self.instance_uuid())
    }

    /// The PCI bus number.
    pub fn bus(self) -> u32 {
        0x10 + self.0 as u32
    }

    /// The PCI address, with a domain of four digits.
    pub fn bus_id(self) -> String {
        format!("0000:{:02X}:00.0", self.bus())
    }
}

fn spell(kind: &str, uuid: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    format!("{kind}-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}
