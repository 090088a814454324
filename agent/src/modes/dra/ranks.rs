//! Ranks a node's cards in the order in which they should be filled. The scheduler has no such preference of
//! its own, so `slice_spec` publishes the ranks, and a claim lists its alternatives by rank. The ranks are
//! only a hint: the scheduler still checks that the pod fits.

use std::cmp::Reverse;

use aliquot_cluster::Room;

/// Holds a card's position under each placement strategy. The card with rank 0 is tried first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ranks {
    /// Packing starts at the fullest card that still has room. Empty cards follow, and full cards come last.
    pub pack: usize,
    /// Spreading starts at the emptiest card.
    pub spread: usize,
}

/// Says how full a card is.
#[derive(Clone, Copy)]
pub struct Occupancy {
    /// The card has this much room when it is empty.
    pub room: Room,
    pub booked: Room,
}

impl Occupancy {
    /// Returns how much of the card's memory or cores is free, whichever is less, in thousandths.
    fn free_per_mille(&self) -> u64 {
        let free = self.room - self.booked;
        let memory = free.memory_mib * 1000 / self.room.memory_mib.max(1);
        let cores = free.cores * 1000 / self.room.cores.max(1);
        memory.min(cores)
    }

    /// Returns whether the card has no seat left, or less than 2% of its memory.
    fn is_full(&self) -> bool {
        let free = self.room - self.booked;
        free.seats == 0 || free.memory_mib < self.room.memory_mib / 50
    }

    fn is_empty(&self) -> bool {
        self.booked.seats == 0
    }
}

/// Returns the ranks of each card, in the order of `cards`.
pub fn rank(cards: &[Occupancy]) -> Vec<Ranks> {
    // Full cards come last. In a cluster with several sizes of card a claim has alternatives for only the
    // first few ranks, and full cards would waste those.
    let pack = positions(cards, |card| {
        (card.is_full(), card.is_empty(), card.free_per_mille(), card.room.memory_mib)
    });
    let spread = positions(cards, |card| (Reverse(card.free_per_mille()), card.booked.seats));
    pack.into_iter().zip(spread).map(|(pack, spread)| Ranks { pack, spread }).collect()
}

/// Returns the position that each card would have if the cards were sorted by `key`. Ties keep their order.
fn positions<K: Ord>(cards: &[Occupancy], key: impl Fn(&Occupancy) -> K) -> Vec<usize> {
    let keys: Vec<_> = cards.iter().map(key).zip(0..cards.len()).collect();
    keys.iter().map(|own| keys.iter().filter(|other| *other < own).count()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packing_starts_at_the_fullest_card_with_room_and_spreading_at_the_emptiest() {
        let room = |memory_mib, cores, seats| Room { memory_mib, cores, seats };
        let booked = [room(0, 0, 0), room(2000, 0, 1), room(8000, 0, 2), room(1000, 90, 1), room(0, 0, 0)];
        let ranks = rank(&booked.map(|booked| Occupancy { room: room(8000, 100, 10), booked }));
        assert_eq!(ranks.iter().map(|ranks| ranks.pack).collect::<Vec<_>>(), [2, 1, 4, 0, 3]);
        assert_eq!(ranks.iter().map(|ranks| ranks.spread).collect::<Vec<_>>(), [0, 2, 4, 3, 1]);
    }
}
