//! How many cards the running pods need, if each stays on the model that it has.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::history::{Allotment, History, Subject};

/// A namespace and a name.
type Pod<'a> = (&'a str, &'a str);

/// What one pod has of one card, which moves as a whole.
#[derive(Default)]
struct Load {
    bytes: u64,
    cores: f64,
}

/// The pods on a card, and what they have together.
#[derive(Default)]
struct Bin<'a> {
    pods: Vec<Pod<'a>>,
    load: Load,
}

/// First fit, largest first.
pub fn cards_needed(history: &History, share_of: impl Fn(&Subject) -> Allotment) -> usize {
    let mut by_model = BTreeMap::<_, BTreeMap<(Pod, &str), Load>>::new();
    for seat in &history.seats {
        let Some(card) = history.cards.get(&seat.card) else { continue };
        let loads = by_model.entry((&card.model, card.usable.0)).or_default();
        let load = loads.entry(((&seat.subject.namespace, &seat.pod), &seat.card)).or_default();
        let share = share_of(&seat.subject);
        load.bytes = load.bytes.saturating_add(share.memory.unwrap_or(card.usable).0).min(card.usable.0);
        load.cores += share.cores.unwrap_or(0.0);
    }
    let pack = |((_, usable), loads): ((_, u64), BTreeMap<(Pod, &str), Load>)| {
        let (mut loads, mut bins) = (Vec::from_iter(loads), Vec::<Bin>::new());
        loads.sort_by_key(|(_, load)| {
            Reverse(((load.bytes as f64 / usable as f64).max(load.cores / 100.0) * 1e6) as u64)
        });
        for ((pod, _), load) in loads {
            // A pod that has two cards needs two.
            let fits = |bin: &Bin| {
                load.bytes <= usable - bin.load.bytes
                    && bin.load.cores + load.cores <= 100.001
                    && !bin.pods.contains(&pod)
            };
            let index = bins.iter().position(fits).unwrap_or(bins.len());
            bins.resize_with(bins.len().max(index + 1), Bin::default);
            bins[index].pods.push(pod);
            bins[index].load.bytes += load.bytes;
            bins[index].load.cores += load.cores;
        }
        bins.len()
    };
    by_model.into_iter().map(pack).sum()
}

#[cfg(test)]
mod tests {
    use aliquot_share::Bytes;

    use super::super::history::{Card, Seat};
    use super::*;

    /// Each seat is a pod and its card, whose first letter is its model.
    fn needed(seats: &[(&str, &str)], gib: u64, cores: Option<f64>) -> usize {
        let card = |name: &str| (name.to_owned(), Card { model: name[..1].into(), usable: Bytes(16 << 30) });
        let seat = |&(pod, card): &(&str, &str)| Seat {
            subject: Subject::default(),
            pod: pod.into(),
            card: card.into(),
        };
        let cards = seats.iter().map(|(_, name)| card(name)).collect();
        let history = History { records: BTreeMap::new(), seats: seats.iter().map(seat).collect(), cards };
        cards_needed(&history, |_| Allotment { memory: Some(Bytes(gib << 30)), cores })
    }

    #[test]
    fn pods_share_a_card_where_memory_cores_and_model_allow() {
        let apart = [("p", "A1"), ("q", "A2"), ("r", "A3"), ("s", "A4")];
        assert_eq!(
            [needed(&apart, 4, None), needed(&apart, 5, None), needed(&apart, 1, Some(50.0))],
            [1, 2, 2]
        );
        assert_eq!(needed(&[("p", "A1"), ("q", "B1")], 1, None), 2);
        assert_eq!(needed(&[("p", "A1"), ("p", "A2")], 1, None), 2);
    }
}
