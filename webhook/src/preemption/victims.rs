//! The cheapest set of pods whose going frees the cards that a pod needs on one node.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use aliquot_cluster::api::Subject;
use aliquot_cluster::{Booking, Card, Room};
use itertools::Itertools;

use crate::request::Choice;

/// Of each size. The largest pods are tried first, so a crowded card still gets a good answer.
const MOST_SETS_TRIED: usize = 2000;

#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub booking: &'a Booking,
    pub choice: &'a Choice,
    pub priority: i64,
}

#[derive(Debug, Default)]
pub struct Occupant {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// None for a pod that is not aliquot's to evict.
    pub priority: Option<i64>,
    pub created: String,
    /// By device name.
    pub rooms: Vec<(String, Room)>,
}

/// A disruption budget.
pub struct Budget {
    pub allowed: usize,
    /// The UIDs of the pods that it covers.
    pub members: Vec<String>,
}

#[derive(Default)]
pub struct Plan<'a> {
    pub victims: Vec<&'a Occupant>,
    /// The UUID of the card for each of the pod's slots.
    pub cards: Vec<String>,
}

/// In order of weight: the highest priority evicted, the number of pods, their priorities together, their
/// memory, and the age of the oldest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost(Option<i64>, usize, i64, u64, Reverse<String>);

impl Cost {
    fn of(victims: &[&Occupant]) -> Self {
        let priorities = || victims.iter().filter_map(|victim| victim.priority);
        let memory = victims.iter().flat_map(|victim| &victim.rooms).map(|(_, room)| room.memory_mib).sum();
        let oldest = victims.iter().map(|victim| &victim.created).min().cloned().unwrap_or_default();
        Self(priorities().max(), victims.len(), priorities().sum(), memory, Reverse(oldest))
    }

    pub fn is_nothing(&self) -> bool {
        self.1 == 0
    }
}

impl Plan<'_> {
    pub fn cost(&self) -> Cost {
        Cost::of(&self.victims)
    }
}

impl Occupant {
    pub fn subject(&self) -> Subject<'_> {
        Subject { kind: "Pod", namespace: Some(&self.namespace), name: &self.name, uid: &self.uid }
    }

    fn room_on(&self, device: &str) -> Room {
        self.rooms.iter().filter(|(name, _)| name == device).map(|(_, room)| *room).sum()
    }
}

/// `fits` says whether the pod has all that it needs of the node, apart from cards, once these pods have gone.
pub fn plan<'a>(
    wanted: Wanted,
    cards: &[Card],
    occupants: &'a [Occupant],
    budgets: &[Budget],
    fits: impl Fn(&[&Occupant]) -> bool,
) -> Option<Plan<'a>> {
    let mut plan = Plan::default();
    for slot in 0..wanted.booking.slots() {
        let is_last = slot + 1 == wanted.booking.slots();
        let on_card = |card: &Card| {
            let needed =
                Some(wanted.booking.room_on(slot, card)).filter(|&needed| card.could_hold(needed))?;
            let is_enough = |victims: &[&Occupant]| !is_last || fits(victims);
            let victims =
                cheapest(card, needed, wanted.priority, occupants, &plan.victims, is_enough, budgets)?;
            Some((victims, card.uuid.clone()))
        };
        let candidates =
            cards.iter().filter(|card| wanted.choice.allows(card) && !plan.cards.contains(&card.uuid));
        let (victims, card) = candidates.filter_map(on_card).min_by_key(|(victims, _)| Cost::of(victims))?;
        plan.victims = victims;
        plan.cards.push(card);
    }
    Some(plan)
}

/// The pods that are `chosen` already, and as few more as free `needed` on this card.
fn cheapest<'a>(
    card: &Card,
    needed: Room,
    priority: i64,
    occupants: &'a [Occupant],
    chosen: &[&'a Occupant],
    fits: impl Fn(&[&Occupant]) -> bool,
    budgets: &[Budget],
) -> Option<Vec<&'a Occupant>> {
    let device = card.device_name();
    let booked: Room = occupants.iter().map(|it| it.room_on(&device)).sum();
    let is_enough = |victims: &[&Occupant]| {
        let staying = booked - victims.iter().map(|it| it.room_on(&device)).sum();
        (card.room - staying).covers(needed) && fits(victims)
    };
    if is_enough(chosen) {
        return Some(chosen.to_vec());
    }

    let is_candidate = |it: &&Occupant| {
        it.priority.is_some_and(|own| own < priority)
            && it.room_on(&device).seats > 0
            && chosen.iter().all(|other| other.uid != it.uid)
            && is_allowed(&[it], budgets)
    };
    let size = |it: &&Occupant| {
        let room = it.room_on(&device);
        room.memory_mib * 100 / card.room.memory_mib.max(1) + room.cores
    };
    let candidates =
        Vec::from_iter(occupants.iter().filter(is_candidate).sorted_by_key(|it| Reverse(size(it))));
    BTreeSet::from_iter(candidates.iter().map(|it| it.priority)).into_iter().find_map(|ceiling| {
        let pool = Vec::from_iter(candidates.iter().copied().filter(|it| it.priority <= ceiling));
        let sizes = (1..=pool.len()).filter(|_| is_enough(&[chosen, &pool].concat()));
        sizes.into_iter().find_map(|count| {
            let sets = pool
                .iter()
                .copied()
                .combinations(count)
                .take(MOST_SETS_TRIED)
                .map(|set| [chosen, &set].concat());
            sets.filter(|set| is_allowed(set, budgets) && is_enough(set)).min_by_key(|set| Cost::of(set))
        })
    })
}

/// The Eviction API also refuses a pod that is under two budgets.
fn is_allowed(victims: &[&Occupant], budgets: &[Budget]) -> bool {
    let covers = |budget: &Budget, victim: &Occupant| budget.members.contains(&victim.uid);
    budgets.iter().all(|budget| victims.iter().filter(|it| covers(budget, it)).count() <= budget.allowed)
        && victims.iter().all(|victim| budgets.iter().filter(|it| covers(it, victim)).count() <= 1)
}

#[cfg(test)]
mod tests {
    use aliquot_cluster::{Stage, Tenant};
    use aliquot_share::Share;

    use super::*;

    /// Each occupant is its name, its card, its GiB and its priority. The cards `a` and `b` have 16 GiB.
    fn evicted(
        memory: &str,
        cards: u64,
        occupants: &[(&str, &str, u64, i64)],
        budgets: &[Budget],
    ) -> Option<String> {
        let room = |gib: u64, cores, seats| Room { memory_mib: gib << 10, cores, seats };
        let node = ["a", "b"].map(|it| Card {
            uuid: it.into(),
            usable_mib: 16 << 10,
            room: room(16, 100, 9),
            ..Card::default()
        });
        let occupants = Vec::from_iter(occupants.iter().map(|&(name, card, gib, priority)| Occupant {
            uid: name.into(),
            priority: (name != "kueue").then_some(priority),
            rooms: vec![(card.into(), room(gib, 0, 1))],
            ..Occupant::default()
        }));
        let share = Share { memory: memory.parse().ok(), ..Share::default() };
        let booking = Booking::new(vec![Tenant::new("c", Stage::Lasting, share, cards)], false);
        let wanted = Wanted { booking: &booking, choice: &Choice::default(), priority: 10 };
        let plan = plan(wanted, &node, &occupants, budgets, |_| true)?;
        Some(plan.victims.iter().map(|it| &it.uid).sorted().join(" "))
    }

    #[test]
    fn the_cheapest_set_on_one_card_goes() {
        let full =
            [("p", "a", 4, 0), ("q", "a", 4, 0), ("r", "a", 8, 5), ("s", "b", 6, 0), ("t", "b", 10, 0)];
        assert_eq!(evicted("4Gi", 1, &full, &[]).unwrap(), "p");
        assert_eq!(evicted("8Gi", 1, &full, &[]).unwrap(), "t");
        assert_eq!(evicted("8Gi", 1, &[&full[..3], &[("u", "b", 16, 10)]].concat(), &[]).unwrap(), "p q");
        assert_eq!(evicted("100%", 1, &full, &[]).unwrap(), "s t");
        assert_eq!(evicted("8Gi", 2, &full, &[]).unwrap(), "p q t");
        assert_eq!(evicted("8Gi", 1, &full[..4], &[]).unwrap(), "");
    }

    #[test]
    fn nobody_goes_in_vain() {
        assert_eq!(
            evicted("12Gi", 1, &[("p", "a", 8, 0), ("q", "a", 8, 10), ("kueue", "b", 16, 0)], &[]),
            None
        );
        assert_eq!(evicted("17Gi", 1, &[("p", "a", 8, 0)], &[]), None);
    }

    #[test]
    fn budgets_are_kept_also_by_victims_together() {
        let full = [("p", "a", 8, 0), ("q", "a", 8, 0), ("r", "b", 16, 5)];
        let budget = |allowed, members: &[&str]| Budget {
            allowed,
            members: members.iter().map(|&it| it.into()).collect(),
        };
        assert_eq!(evicted("16Gi", 1, &full, &[budget(2, &["p", "q"])]).unwrap(), "p q");
        assert_eq!(evicted("16Gi", 1, &full, &[budget(1, &["p", "q"])]).unwrap(), "r");
        assert_eq!(evicted("16Gi", 1, &full, &[budget(1, &["p", "q", "r"]), budget(1, &["r"])]), None);
    }
}
