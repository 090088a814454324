//! A card as its agent offers it.

use std::ops::{Add, Sub};

use aliquot_share::{Bytes, Memory};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::json::{items, quantity, string};
use crate::names::DRIVER;

/// One entry of a node's annotation.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Card {
    /// As NVML gives it.
    pub uuid: String,
    /// As NVML gives it.
    pub model: String,
    /// Its memory less what the driver keeps.
    pub usable_mib: u64,
    /// What may be booked in all, which the operator's ratios decide.
    pub room: Room,
}

/// An amount of each thing that is booked on a card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Room {
    /// Memory.
    pub memory_mib: u64,
    /// Whole percents of its time.
    pub cores: u64,
    /// One for each pod. A pod that wants the card to itself takes them all.
    pub seats: u64,
}

impl Card {
    /// Its name as a DRA device.
    pub fn device_name(&self) -> String {
        self.uuid.to_lowercase()
    }

    /// What a memory share books. A percentage is of the usable memory, so that four quarters fit.
    pub fn mib_for(&self, memory: Option<Memory>) -> u64 {
        match memory {
            None => self.usable_mib,
            Some(Memory::Size(size)) => size.mib(),
            Some(part) => part.on_card(Bytes::from_mib(self.usable_mib)).mib().max(1),
        }
    }

    /// Whether it could hold this much if it were empty. No ratio makes one pod's room larger than the card.
    pub fn could_hold(&self, wanted: Room) -> bool {
        wanted.memory_mib <= self.usable_mib && self.room.covers(wanted)
    }
}

impl Room {
    /// Whether it is at least `other` in every respect.
    pub fn covers(self, other: Self) -> bool {
        self.memory_mib >= other.memory_mib && self.cores >= other.cores && self.seats >= other.seats
    }

    /// The entries of a ResourceClaim's allocation that are aliquot's, each with what it books.
    pub fn allocated(claim: &Value) -> impl Iterator<Item = (&Value, Self)> {
        let results = items(&claim["status"]["allocation"]["devices"]["results"]).iter();
        results.filter(|result| string(&result["driver"]) == DRIVER).map(|result| {
            let amount = |name| quantity(&result["consumedCapacity"][name]).unwrap_or_default() as u64;
            let memory_mib = Bytes(amount("memory")).mib();
            (result, Self { memory_mib, cores: amount("cores"), seats: amount("seats") })
        })
    }

    fn combine(self, other: Self, join: fn(u64, u64) -> u64) -> Self {
        Self {
            memory_mib: join(self.memory_mib, other.memory_mib),
            cores: join(self.cores, other.cores),
            seats: join(self.seats, other.seats),
        }
    }
}

impl Add for Room {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }
}

impl Sub for Room {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }
}

impl std::iter::Sum for Room {
    fn sum<I: Iterator<Item = Self>>(rooms: I) -> Self {
        rooms.fold(Self::default(), Add::add)
    }
}
