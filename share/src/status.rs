//! Cards and their tenants at one instant: what `aliquot top` shows, and the node agent writes for it.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Uuid};

/// The version of the format. Readers pass over fields that they do not know, so adding one keeps it.
pub const VERSION: u32 = 1;

/// One machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// [`VERSION`].
    pub version: u32,
    /// When it was taken, in milliseconds of Unix time.
    pub unix_ms: u64,
    /// The cards.
    pub cards: Vec<CardStatus>,
    /// One entry for each card of each tenant.
    pub tenants: Vec<TenantStatus>,
}

/// One card.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CardStatus {
    /// Its UUID.
    pub uuid: Uuid,
    /// Its index in NVML.
    pub index: u32,
    /// Its name in NVML.
    pub model: String,
    /// Its size.
    pub total: Bytes,
    /// What the driver says is in use.
    pub used: Bytes,
    /// The sum of its tenants' memory shares.
    pub allotted: Bytes,
    /// The sum of its tenants' cores shares, in percent.
    pub allotted_cores: f64,
    /// Busy time in percent.
    pub utilisation: Option<u32>,
    /// In degrees Celsius.
    pub temperature: Option<u32>,
    /// What it draws.
    pub power_watts: Option<f64>,
}

/// One tenant on one card.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TenantStatus {
    /// On a node, `namespace/pod/container`.
    pub name: String,
    /// The card.
    pub card: Uuid,
    /// Its cap there.
    pub memory_limit: Option<Bytes>,
    /// What it holds.
    pub memory_used: Bytes,
    /// The most that it has held.
    pub memory_peak: Bytes,
    /// Its cores share, in percent.
    pub cores_limit: Option<f64>,
    /// How many of its allocations the cap has refused.
    pub refused: u64,
    /// Its time on the card, where its launches are priced.
    pub busy_seconds: Option<f64>,
    /// The wall time in which it was held back.
    pub throttled_seconds: f64,
    /// False if it uses the card past its share, or without the shim.
    pub is_enforced: bool,
}
