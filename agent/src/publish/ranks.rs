//! The order in which a node's cards should be filled. The scheduler is steered by it, and still checks the room.

use std::cmp::Reverse;

use aliquot_cluster::Room;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ranks {
    /// From the fullest card that has room to the empty ones.
    pub pack: usize,
    /// From the emptiest card.
    pub spread: usize,
}

/// Each card comes as its room and what is booked of it.
pub fn rank(cards: &[(Room, Room)]) -> Vec<Ranks> {
    // Whichever runs out first decides, in thousandths.
    let free_part = |&(room, booked): &(Room, Room)| {
        let free = room - booked;
        (free.memory_mib * 1000 / room.memory_mib.max(1)).min(free.cores * 1000 / room.cores.max(1))
    };
    // With several sizes of card only the first ranks have alternatives, so full cards must not hold them.
    let pack_key = |card @ &(room, booked): &(Room, Room)| {
        let is_full = (room - booked).seats == 0 || (room - booked).memory_mib < room.memory_mib / 50;
        (is_full, booked.seats == 0, free_part(card), room.memory_mib)
    };
    let spread_key = |card: &(Room, Room)| (Reverse(free_part(card)), card.1.seats);
    let ranks = |(index, card): (usize, &(Room, Room))| {
        let others = || cards.iter().enumerate();
        Ranks {
            pack: others().filter(|&(at, other)| (pack_key(other), at) < (pack_key(card), index)).count(),
            spread: others()
                .filter(|&(at, other)| (spread_key(other), at) < (spread_key(card), index))
                .count(),
        }
    };
    cards.iter().enumerate().map(ranks).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packing_starts_at_the_tightest_card_with_room_and_spreading_at_the_emptiest() {
        let room = |memory_mib, cores, seats| Room { memory_mib, cores, seats };
        let booked = [room(0, 0, 0), room(2000, 0, 1), room(8000, 0, 2), room(1000, 90, 1), room(0, 0, 0)];
        let ranks = rank(&booked.map(|booked| (room(8000, 100, 10), booked)));
        assert_eq!(Vec::from_iter(ranks.iter().map(|it| it.pack)), [2, 1, 4, 0, 3]);
        assert_eq!(Vec::from_iter(ranks.iter().map(|it| it.spread)), [0, 2, 4, 3, 1]);
    }
}
