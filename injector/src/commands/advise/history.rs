//! Reads each container's usage, and where it runs now, from the metrics that aliquot's agents export.
//!
//! The queries contain no text from the user, only numbers. `--namespace` is applied to the answers instead.

use std::collections::BTreeMap;

use aliquot_share::Bytes;
use anyhow::Result;
use serde::Serialize;

use super::prometheus::{Prometheus, Sample};

/// A container's use of card time is taken from its busiest window of this length.
const WINDOW_SECONDS: u64 = 300;
/// A limit counts as not enforced if it was out of force for more than this fraction of the time.
const UNENFORCED_FRACTION: f64 = 0.01;

/// Identifies a container of a workload. It stands for that container in all of the workload's pods.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct ContainerId {
    pub namespace: String,
    pub workload: String,
    pub container: String,
}

/// Holds the share that a container has on each of its cards. `None` means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct CardShare {
    pub memory: Option<Bytes>,
    /// The percentage of the card's time.
    pub cores: Option<f64>,
}

/// Holds a container's share and usage. Each figure is the highest among the workload's pods and cards.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Record {
    pub share: CardShare,
    /// The length of the container's history.
    pub seconds_seen: f64,
    pub memory_peak: Bytes,
    pub was_refused: bool,
    /// The percentage of the card's time in the busiest window, if the container has lived through a whole one.
    pub busy_percent: Option<f64>,
    /// The percentage of the time spent throttled, in the worst window.
    pub throttled_percent: f64,
    pub was_unenforced: bool,
}

/// Says that a container of one running pod is on one card.
pub struct Placement {
    pub id: ContainerId,
    pub pod: String,
    pub card: String,
}

/// Describes a card. Its `usable` memory leaves out what the driver reserves.
pub struct Card {
    pub model: String,
    pub usable: Bytes,
}

/// Holds all that `advise` reads from Prometheus.
pub struct History {
    pub records: BTreeMap<ContainerId, Record>,
    pub placements: Vec<Placement>,
    /// The cards, by UUID.
    pub cards: BTreeMap<String, Card>,
}

fn container_of(sample: &Sample) -> ContainerId {
    ContainerId {
        namespace: sample.label("namespace"),
        workload: sample.label("workload"),
        container: sample.label("container"),
    }
}

/// Returns the resolution at which a history of this many seconds is queried.
pub fn step_seconds(seconds: u64) -> u64 {
    (seconds / 60).clamp(1, WINDOW_SECONDS)
}

impl History {
    /// Returns the usable memory of the largest card that a container is on now.
    pub fn largest_card_of(&self, id: &ContainerId) -> Option<Bytes> {
        let own = self.placements.iter().filter(|placement| placement.id == *id);
        own.filter_map(|placement| self.cards.get(&placement.card)).map(|card| card.usable).max()
    }

    /// Reads the history of the last `seconds`.
    pub fn read(server: &Prometheus, seconds: u64) -> Result<Self> {
        const USED: &str = "aliquot_container_memory_used_bytes";
        let step = step_seconds(seconds);
        let by_container = |series: &str| format!("max by (namespace, workload, container) ({series})");
        let highest =
            |metric: &str| by_container(&format!("max_over_time(aliquot_container_{metric}[{seconds}s])"));
        let highest_in_steps =
            |series: &str| by_container(&format!("max_over_time(({series})[{seconds}s:{step}s])"));
        let rate = |metric: &str| format!("100 * rate(aliquot_container_{metric}[{WINDOW_SECONDS}s])");
        // Use the share of the running pods. Fall back to earlier pods only if none is running, because a running
        // pod with no such series has no limit now.
        let share = |metric: &str| {
            format!(
                "{} or ({} unless {})",
                by_container(&format!("aliquot_container_{metric}")),
                highest(metric),
                by_container(USED)
            )
        };

        let mut records = BTreeMap::<ContainerId, Record>::new();
        let mut gather = |query: String, keep: fn(&mut Record, f64)| {
            let samples = server.query(&query)?;
            let values = samples.iter().filter_map(|sample| Some((container_of(sample), sample.value()?)));
            values.for_each(|(id, value)| keep(records.entry(id).or_default(), value));
            anyhow::Ok(())
        };
        let steps_seen = format!("count_over_time(({})[{seconds}s:{step}s])", by_container(USED));
        gather(format!("{step} * ({steps_seen} - 1)"), |record, seconds| record.seconds_seen = seconds)?;
        for metric in ["memory_peak_bytes", "memory_used_bytes"] {
            gather(highest(metric), |record, bytes| {
                record.memory_peak = record.memory_peak.max(Bytes(bytes as u64))
            })?;
        }
        gather(share("memory_limit_bytes"), |record, bytes| record.share.memory = Some(Bytes(bytes as u64)))?;
        gather(share("cores_limit_ratio"), |record, ratio| {
            record.share.cores = Some((ratio * 1e4).round() / 100.0)
        })?;
        // Use the counter itself. Its increase would miss a refusal that came before the first scrape.
        gather(highest("refused_allocations_total"), |record, count| record.was_refused = count > 0.0)?;
        // Leave out pods that have not lived through a whole window, because their rates would be too low.
        let lived = format!("{USED} offset {WINDOW_SECONDS}s and {USED} and count_over_time({USED}[2m])");
        let busy = format!("{} and {lived}", rate("busy_seconds_total"));
        gather(highest_in_steps(&busy), |record, percent| record.busy_percent = Some(percent))?;
        gather(highest_in_steps(&rate("throttled_seconds_total")), |record, percent| {
            record.throttled_percent = percent
        })?;
        let unenforced =
            by_container(&format!("1 - avg_over_time(aliquot_container_limit_enforced[{seconds}s])"));
        gather(unenforced, |record, fraction| record.was_unenforced = fraction > UNENFORCED_FRACTION)?;

        let placements =
            server.query(&format!("max by (namespace, workload, container, pod, card) ({USED})"))?;
        let placement = |sample: &Sample| Placement {
            id: container_of(sample),
            pod: sample.label("pod"),
            card: sample.label("card"),
        };
        let cards = server.query("max by (card, model) (aliquot_card_memory_usable_bytes)")?;
        let card = |sample: &Sample| {
            Some((
                sample.label("card"),
                Card { model: sample.label("model"), usable: Bytes(sample.value()? as u64) },
            ))
        };
        Ok(Self {
            records,
            placements: placements.iter().map(placement).collect(),
            cards: cards.iter().filter_map(card).collect(),
        })
    }
}
