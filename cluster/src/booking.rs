//! What a pod was admitted with, and how much of a card that takes.

use std::ops::Range;

use aliquot_share::{Cores, Memory, Percent, Share};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Card, Room};

const VERSION: u32 = 1;

/// The shares of one pod. It is stored in the pod, and in the claim as the driver's parameters.
///
/// The pod's cards are numbered as slots. A tenant with one card is usually on slot 0, one with two also on slot 1.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Booking {
    version: u32,
    /// In the order in which their containers start.
    pub tenants: Vec<Tenant>,
    /// Whether no other pod may be on its cards.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub exclusive: bool,
}

/// A container with a share.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tenant {
    /// The container's name.
    pub container: String,
    /// When it runs.
    pub stage: Stage,
    /// Of each of its cards.
    pub share: Share,
    /// How many cards.
    pub cards: u64,
    /// The slot of the first.
    #[serde(default, rename = "firstSlot")]
    pub first_slot: u64,
}

/// When a container runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// To its end, before the next one starts.
    Init,
    /// From its start for as long as the pod: a sidecar or a main container.
    Lasting,
}

impl Tenant {
    /// A tenant on the pod's first cards.
    pub fn new(container: &str, stage: Stage, share: Share, cards: u64) -> Self {
        Self { container: container.to_owned(), stage, share, cards, first_slot: 0 }
    }

    /// The slots of its cards.
    pub fn slots(&self) -> Range<u64> {
        self.first_slot..self.first_slot.saturating_add(self.cards)
    }

    /// The whole percents that it books on each card.
    pub fn cores(&self) -> u64 {
        self.share.cores.map_or(0, |Cores(part)| part.of(10_000).div_ceil(100))
    }
}

impl Booking {
    /// A booking in this build's format. In an exclusive one, a container that takes all of a card's time or
    /// memory shares with no other, as under HAMi.
    pub fn new(mut tenants: Vec<Tenant>, exclusive: bool) -> Self {
        let (mut first, mut end, mut is_taken) = (0, 0, false);
        for tenant in tenants.iter_mut().filter(|tenant| exclusive && tenant.stage == Stage::Lasting) {
            let takes_all = tenant.cores() == 100 || tenant.share.memory == Some(Memory::Part(Percent::ALL));
            if is_taken || takes_all {
                first = end;
            }
            tenant.first_slot = first;
            (end, is_taken) = (end.max(tenant.slots().end), takes_all);
        }
        Self { version: VERSION, tenants, exclusive }
    }

    /// A stored booking, or why it cannot be read.
    pub fn from_json(stored: &Value) -> Result<Self, String> {
        if stored["version"] != VERSION {
            return Err(format!("it has version {}, and this aliquot reads {VERSION}", stored["version"]));
        }
        Self::deserialize(stored).map_err(|error| error.to_string())
    }

    /// The booking that the webhook left in a pod.
    pub fn of_pod(pod: &Value) -> Option<Self> {
        let text = pod["metadata"]["annotations"][crate::names::BOOKING].as_str()?;
        Self::from_json(&serde_json::from_str(text).ok()?).ok()
    }

    /// How many cards the pod has.
    pub fn slots(&self) -> u64 {
        self.tenants.iter().map(|tenant| tenant.slots().end).max().unwrap_or(0)
    }

    /// What the pod books if `card` fills a slot.
    pub fn room_on(&self, slot: u64, card: &Card) -> Room {
        let has_whole = self.on(slot).any(|tenant| tenant.share.memory.is_none());
        Room {
            memory_mib: self.stated_mib(slot, card).max(if has_whole { card.mib_for(None) } else { 0 }),
            cores: self.peak(slot, Tenant::cores),
            seats: if self.exclusive { card.room.seats.max(1) } else { 1 },
        }
    }

    /// A tenant's part of the pod's memory on each card. Those without a memory share divide what the
    /// others leave, so that a quota counts the card once.
    pub fn mib_of(&self, tenant: &Tenant, card: &Card) -> u64 {
        if tenant.share.memory.is_some() {
            return card.mib_for(tenant.share.memory);
        }
        let lasting = || self.on(tenant.first_slot).filter(|it| it.stage == Stage::Lasting);
        let (rivals, parts): (Vec<_>, _) = match tenant.stage {
            Stage::Lasting => (lasting().collect(), lasting().filter(|it| it.share.memory.is_none()).count()),
            Stage::Init => {
                let earlier = self.on(tenant.first_slot).take_while(|it| *it != tenant);
                (earlier.filter(|it| it.stage == Stage::Lasting).collect(), 1)
            }
        };
        let counts = |rival: &&Tenant| tenant.stage == Stage::Init || rival.share.memory.is_some();
        let taken = rivals.into_iter().filter(counts).map(|rival| self.mib_of(rival, card)).sum();
        (card.usable_mib.saturating_sub(taken) / parts.max(1) as u64).max(1)
    }

    fn stated_mib(&self, slot: u64, card: &Card) -> u64 {
        self.peak(slot, |tenant| tenant.share.memory.map_or(0, |memory| card.mib_for(Some(memory))))
    }

    /// The most that is in use at once. Init containers run in turn, beside the sidecars before them.
    fn peak(&self, slot: u64, amount: impl Fn(&Tenant) -> u64) -> u64 {
        let (mut lasting, mut peak) = (0, 0);
        for tenant in self.on(slot) {
            peak = peak.max(lasting + amount(tenant));
            if tenant.stage == Stage::Lasting {
                lasting += amount(tenant);
            }
        }
        peak
    }

    /// The tenants of one of its cards.
    pub fn on(&self, slot: u64) -> impl Iterator<Item = &Tenant> {
        self.tenants.iter().filter(move |tenant| tenant.slots().contains(&slot))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card() -> Card {
        let room = Room { memory_mib: 16000, cores: 100, seats: 10 };
        Card { uuid: "GPU-0".into(), model: "A".into(), usable_mib: 16000, room }
    }

    fn booking(tenants: &[(Stage, &str, &str, u64)]) -> Booking {
        let tenant = |(index, &(stage, memory, cores, cards)): (usize, &(Stage, &str, &str, u64))| Tenant {
            container: format!("c{index}"),
            stage,
            share: Share { memory: memory.parse().ok(), cores: cores.parse().ok(), ..Share::default() },
            cards,
            first_slot: 0,
        };
        Booking::new(tenants.iter().enumerate().map(tenant).collect(), false)
    }

    #[test]
    fn init_containers_that_run_in_turn_are_not_added_up() {
        let pod = booking(&[
            (Stage::Init, "9000Mi", "90", 1),
            (Stage::Lasting, "1000Mi", "12.5", 1),
            (Stage::Init, "9000Mi", "20", 1),
            (Stage::Lasting, "25%", "30", 2),
        ]);
        assert_eq!(pod.room_on(0, &card()), Room { memory_mib: 10000, cores: 90, seats: 1 });
        assert_eq!(pod.room_on(1, &card()), Room { memory_mib: 4000, cores: 30, seats: 1 });
    }

    #[test]
    fn tenants_without_a_memory_share_book_the_card_once() {
        let pod = booking(&[
            (Stage::Lasting, "1000Mi", "", 1),
            (Stage::Init, "", "", 1),
            (Stage::Lasting, "", "50", 1),
            (Stage::Lasting, "", "20", 1),
        ]);
        assert_eq!(pod.room_on(0, &card()).memory_mib, 16000);
        let charges = Vec::from_iter(pod.tenants.iter().map(|tenant| pod.mib_of(tenant, &card())));
        assert_eq!(charges, [1000, 15000, 7500, 7500]);
    }

    #[test]
    fn a_version_1_booking_is_read_and_a_later_one_is_refused() {
        let mut stored = serde_json::json!({ "version": 1, "tenants": [
            { "container": "c0", "stage": "lasting", "share": { "memory": "25%", "cores": "30%" }, "cards": 2 },
        ]});
        assert_eq!(Booking::from_json(&stored), Ok(booking(&[(Stage::Lasting, "25%", "30", 2)])));
        stored["version"] = 2.into();
        assert!(Booking::from_json(&stored).unwrap_err().contains("version 2"));
    }
}
