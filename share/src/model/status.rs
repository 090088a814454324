//! Cards and their tenants at one instant: what `aliquot top` shows, and the node agent writes for it.

use serde::{Deserialize, Serialize};

use crate::model::{Bytes, Uuid};

/// The version of the format. Readers ignore fields that they do not know, so a new field needs no new version.
pub const VERSION: u32 = 1;

/// The status of one machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// The format's version, [`VERSION`].
    pub version: u32,
    /// When the status was taken, in milliseconds of Unix time.
    pub unix_ms: u64,
    /// The machine's cards.
    pub cards: Vec<CardStatus>,
    /// One entry for each card of each tenant.
    pub tenants: Vec<TenantStatus>,
}

/// The status of one card.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CardStatus {
    /// The card's UUID.
    pub uuid: Uuid,
    /// Its index in NVML.
    pub index: u32,
    /// Its name in NVML.
    pub model: String,
    /// Its memory.
    pub total: Bytes,
    /// The memory that the driver says is in use.
    pub used: Bytes,
    /// The sum of its tenants' memory shares.
    pub allotted: Bytes,
    /// The sum of its tenants' cores shares, in percent.
    pub allotted_cores: f64,
    /// The part of the time in which it is busy, in percent.
    pub utilisation: Option<u32>,
    /// Its temperature in degrees Celsius.
    pub temperature: Option<u32>,
    /// The power that it draws.
    pub power_watts: Option<f64>,
}

/// The status of one tenant on one card.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TenantStatus {
    /// The tenant's name. On a node it is `namespace/pod/container`.
    pub name: String,
    /// The card.
    pub card: Uuid,
    /// The tenant's memory cap on that card.
    pub memory_limit: Option<Bytes>,
    /// The memory that it holds.
    pub memory_used: Bytes,
    /// The most memory that it has held.
    pub memory_peak: Bytes,
    /// Its cores share, in percent.
    pub cores_limit: Option<f64>,
    /// How many of its allocations the cap has refused.
    pub refused: u64,
    /// Its time on the card. `aliquot top` knows this only if the tenant's launches pass through the limiter.
    pub busy_seconds: Option<f64>,
    /// The wall time in which it was throttled.
    pub throttled_seconds: f64,
    /// False if it uses the card past its share, or without the shim.
    pub is_enforced: bool,
}
