//! Tracks which cards are reserved for a preempting pod. The webhook marks the pods that it evicts, the
//! *victims*, with a [`Hold`]. While the hold lasts, `steps` publishes a minimum priority on its cards, so
//! that the victims' replacements cannot take the freed room.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aliquot_cluster::Hold;

use crate::inventory::PodInfo;

/// A hold lasts this long after it is first seen, which gives the eviction time to begin. It also lasts this
/// long after the last victim has gone, which gives the scheduler time to retry the preempting pod.
const HOLD_DURATION: Duration = Duration::from_secs(30);

/// Maps the UID of each preempting pod to its hold and the hold's expiry.
#[derive(Default)]
pub struct Holds(HashMap<String, (Hold, Instant)>);

impl Holds {
    /// Starts, extends and ends holds according to the pods that are on the node now.
    pub fn update(&mut self, pods: &[Arc<PodInfo>], now: Instant) {
        for pod in pods {
            let Some(hold) = &pod.hold else { continue };
            let (_, expiry) =
                self.0.entry(hold.for_pod.clone()).or_insert((hold.clone(), now + HOLD_DURATION));
            if pod.is_terminating {
                *expiry = now + HOLD_DURATION;
            }
        }
        // A hold ends as soon as its preempting pod is on the node.
        for pod in pods {
            self.0.entry(pod.uid.clone()).and_modify(|(_, expiry)| *expiry = now);
        }
        // Remember an expired hold while any pod is marked with it. Otherwise the mark would start it again.
        let is_marked = |hold: &Hold| pods.iter().any(|pod| pod.hold.as_ref() == Some(hold));
        self.0.retain(|_, (hold, expiry)| now < *expiry || is_marked(hold));
    }

    /// Returns the priority that a pod needs to take the card with this UUID. With no hold, any
    /// priority will do.
    pub fn least_priority(&self, card: &str, now: Instant) -> i64 {
        let active = self.0.values().filter(|(_, expiry)| now < *expiry).map(|(hold, _)| hold);
        let on_card = active.filter(|hold| hold.cards.iter().any(|uuid| uuid == card));
        on_card.map(|hold| hold.priority).max().unwrap_or(i32::MIN.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a pod that is marked with a hold on card `a`, for the pod `urgent`.
    fn marked_pod(uid: &str, is_terminating: bool) -> [Arc<PodInfo>; 1] {
        let hold = Hold { for_pod: "urgent".into(), priority: 7, node: "n".into(), cards: vec!["a".into()] };
        [Arc::new(PodInfo { uid: uid.into(), hold: Some(hold), is_terminating, ..PodInfo::default() })]
    }

    /// Takes the pods that are on the node at each of several seconds, and returns whether card
    /// `a` is held then.
    fn is_held(timeline: &[(u64, &[Arc<PodInfo>])]) -> Vec<bool> {
        let start = Instant::now();
        let mut holds = Holds::default();
        let step = |&(second, pods): &(u64, &[Arc<PodInfo>])| {
            let now = start + Duration::from_secs(second);
            holds.update(pods, now);
            assert!(holds.least_priority("b", now) < 0, "other cards must not be held");
            holds.least_priority("a", now) == 7
        };
        timeline.iter().map(step).collect()
    }

    #[test]
    fn a_card_is_held_until_the_preempting_pod_arrives() {
        let (running, leaving) = (marked_pod("victim", false), marked_pod("victim", true));
        let timeline = [(0, &running[..]), (90, &leaving), (100, &[]), (101, &marked_pod("urgent", false))];
        assert_eq!(is_held(&timeline), [true, true, true, false]);
    }

    #[test]
    fn a_hold_expires_30_seconds_after_its_last_victim_has_gone() {
        assert_eq!(is_held(&[(0, &marked_pod("victim", true)), (29, &[]), (31, &[])]), [true, true, false]);
    }

    #[test]
    fn a_hold_whose_victim_is_never_evicted_expires_and_does_not_start_again() {
        let running = marked_pod("victim", false);
        assert_eq!(is_held(&[(0, &running), (31, &running), (32, &running)]), [true, false, false]);
    }
}
