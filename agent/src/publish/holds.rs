//! The cards that are kept for a pod of higher priority while others leave them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aliquot_cluster::Hold;

use crate::pods::Pod;

/// For the eviction to begin, and for the scheduler to try the pod again once the last victim has gone.
const LINGERING: Duration = Duration::from_secs(30);

/// By the pod that each is for, with its end. One that is over is remembered for as long as a victim has it.
#[derive(Default)]
pub struct Holds(HashMap<String, (Hold, Instant)>);

impl Holds {
    pub fn update(&mut self, pods: &[Arc<Pod>], now: Instant) {
        for pod in pods {
            let Some(hold) = &pod.hold else { continue };
            let (_, end) = self.0.entry(hold.for_pod.clone()).or_insert((hold.clone(), now + LINGERING));
            if pod.is_terminating {
                *end = now + LINGERING;
            }
        }
        for pod in pods {
            self.0.entry(pod.uid.clone()).and_modify(|(_, end)| *end = now);
        }
        self.0.retain(|_, (hold, end)| now < *end || pods.iter().any(|pod| pod.hold.as_ref() == Some(hold)));
    }

    /// The priority that a pod needs for this card.
    pub fn least_priority(&self, card: &str, now: Instant) -> i64 {
        let current =
            self.0.values().filter(|(hold, end)| now < *end && hold.cards.iter().any(|it| it == card));
        current.map(|(hold, _)| hold.priority).max().unwrap_or(i32::MIN.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_is_held_until_its_pod_comes_or_has_had_time_to() {
        let hold = Hold { for_pod: "urgent".into(), priority: 7, node: "n".into(), cards: vec!["a".into()] };
        let pod = |uid: &str, is_terminating| {
            Arc::new(Pod { uid: uid.into(), hold: Some(hold.clone()), is_terminating, ..Pod::default() })
        };
        let start = Instant::now();
        let play = |steps: &[(u64, &[Arc<Pod>])]| {
            let mut holds = Holds::default();
            let step = |&(second, pods): &(u64, &[Arc<Pod>])| {
                let now = start + Duration::from_secs(second);
                holds.update(pods, now);
                assert!(holds.least_priority("b", now) < 0);
                holds.least_priority("a", now) == 7
            };
            Vec::from_iter(steps.iter().map(step))
        };
        let (marked, leaving, arrived) =
            ([pod("victim", false)], [pod("victim", true)], [pod("urgent", false)]);

        assert_eq!(
            play(&[(0, &marked), (90, &leaving), (100, &[]), (101, &arrived)]),
            [true, true, true, false]
        );
        assert_eq!(play(&[(0, &leaving), (29, &[]), (31, &[])]), [true, true, false]);
        assert_eq!(play(&[(0, &marked), (31, &marked), (32, &marked)]), [true, false, false]);
    }
}
