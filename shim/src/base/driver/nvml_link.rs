//! The shim's handle of one card in NVML, which it finds again when it has lost it.
//!
//! The program shares NVML with the shim, and can shut it down once too often. NVML can also fail to start for a
//! passing reason, such as a shortage of descriptors.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use aliquot_share::time::SECOND;

use super::nvml::{self, Device};
use crate::base::clock::{self, RateLimit};

/// Holds a card's handle, and what is needed to find it. See [`Device::find`].
pub struct NvmlLink {
    uuid: Option<u128>,
    ordinal: usize,
    /// The handle, or zero.
    handle: AtomicUsize,
    retries: RateLimit,
}

impl NvmlLink {
    pub fn connect(uuid: Option<u128>, ordinal: usize) -> Self {
        let link = Self { uuid, ordinal, handle: AtomicUsize::new(0), retries: RateLimit::new(SECOND) };
        link.find();
        link
    }

    /// Returns the card's handle, if NVML is available.
    pub fn device(&self) -> Option<Device> {
        if self.handle.load(Relaxed) != 0 && nvml::is_shut_down() {
            self.find();
        }
        Some(Device(self.handle.load(Relaxed))).filter(|device| device.0 != 0)
    }

    /// Tries again now and then if NVML was not available. That may load the library, so no lock should be held.
    pub fn retry(&self) {
        if self.handle.load(Relaxed) == 0 && self.retries.allows(clock::now()) {
            self.find();
        }
    }

    fn find(&self) {
        self.handle.store(Device::find(self.uuid, self.ordinal).unwrap_or_default().0, Relaxed);
    }
}
