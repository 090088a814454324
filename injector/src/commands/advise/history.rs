//! What the agents' metrics say of each workload. No text of the user's goes into a query.

use std::collections::BTreeMap;

use aliquot_share::Bytes;
use anyhow::Result;
use serde::Serialize;

use super::prometheus::{Prometheus, Sample};

/// Card time is judged by the busiest stretch of this length.
const STRETCH_SECONDS: u64 = 300;
/// Of the time. Less is a passing fault.
const UNENFORCED_PART: f64 = 0.01;

/// One container in all the pods of a workload.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Subject {
    pub namespace: String,
    pub workload: String,
    pub container: String,
}

/// A share on each card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Allotment {
    pub memory: Option<Bytes>,
    /// In percent.
    pub cores: Option<f64>,
}

/// The worst of a subject's pods and cards.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Record {
    pub share: Allotment,
    pub seconds_seen: f64,
    pub memory_peak: Bytes,
    pub was_refused: bool,
    pub busy_percent: Option<f64>,
    pub throttled_percent: f64,
    pub was_unenforced: bool,
}

/// A container that has a card now.
pub struct Seat {
    pub subject: Subject,
    pub pod: String,
    pub card: String,
}

pub struct Card {
    pub model: String,
    pub usable: Bytes,
}

pub struct History {
    pub records: BTreeMap<Subject, Record>,
    pub seats: Vec<Seat>,
    /// By UUID.
    pub cards: BTreeMap<String, Card>,
}

fn subject(sample: &Sample) -> Subject {
    Subject {
        namespace: sample.label("namespace"),
        workload: sample.label("workload"),
        container: sample.label("container"),
    }
}

/// How finely a history of this length is looked at, in seconds.
pub fn step(seconds: u64) -> u64 {
    (seconds / 60).clamp(1, STRETCH_SECONDS)
}

impl History {
    /// The last `seconds`.
    pub fn read(server: &Prometheus, seconds: u64) -> Result<Self> {
        const USED: &str = "aliquot_container_memory_used_bytes";
        let step = step(seconds);
        let worst = |series: &str| format!("max by (namespace, workload, container) ({series})");
        let ever = |metric: &str| worst(&format!("max_over_time(aliquot_container_{metric}[{seconds}s])"));
        let in_steps = |series: &str| worst(&format!("max_over_time(({series})[{seconds}s:{step}s])"));
        let rate = |metric: &str| format!("100 * rate(aliquot_container_{metric}[{STRETCH_SECONDS}s])");
        // The share of the pods that are running, or else of those that ran. One that runs may have none.
        let share = |metric: &str| {
            format!(
                "{} or ({} unless {})",
                worst(&format!("aliquot_container_{metric}")),
                ever(metric),
                worst(USED)
            )
        };

        let mut records = BTreeMap::<Subject, Record>::new();
        let mut gather = |query: String, keep: fn(&mut Record, f64)| {
            let samples = server.query(&query)?;
            let values = samples.iter().filter_map(|sample| Some((subject(sample), sample.value()?)));
            values.for_each(|(subject, value)| keep(records.entry(subject).or_default(), value));
            anyhow::Ok(())
        };
        let steps_seen = format!("count_over_time(({})[{seconds}s:{step}s])", worst(USED));
        gather(format!("{step} * ({steps_seen} - 1)"), |it, seconds| it.seconds_seen = seconds)?;
        for metric in ["memory_peak_bytes", "memory_used_bytes"] {
            gather(ever(metric), |it, bytes| it.memory_peak = it.memory_peak.max(Bytes(bytes as u64)))?;
        }
        gather(share("memory_limit_bytes"), |it, bytes| it.share.memory = Some(Bytes(bytes as u64)))?;
        gather(share("cores_limit_ratio"), |it, ratio| it.share.cores = Some((ratio * 1e4).round() / 100.0))?;
        // Not its increase, which would miss a refusal before the first scrape.
        gather(ever("refused_allocations_total"), |it, count| it.was_refused = count > 0.0)?;
        // The rate of a pod that has not lived through a whole stretch would be too low.
        let lived = format!("{USED} offset {STRETCH_SECONDS}s and {USED} and count_over_time({USED}[2m])");
        let busy = format!("{} and {lived}", rate("busy_seconds_total"));
        gather(in_steps(&busy), |it, percent| it.busy_percent = Some(percent))?;
        gather(in_steps(&rate("throttled_seconds_total")), |it, percent| it.throttled_percent = percent)?;
        let unenforced = worst(&format!("1 - avg_over_time(aliquot_container_limit_enforced[{seconds}s])"));
        gather(unenforced, |it, part| it.was_unenforced = part > UNENFORCED_PART)?;

        let seats = server.query(&format!("max by (namespace, workload, container, pod, card) ({USED})"))?;
        let seat = |it: &Sample| Seat { subject: subject(it), pod: it.label("pod"), card: it.label("card") };
        let cards = server.query("max by (card, model) (aliquot_card_memory_usable_bytes)")?;
        let card = |it: &Sample| {
            Some((it.label("card"), Card { model: it.label("model"), usable: Bytes(it.value()? as u64) }))
        };
        Ok(Self {
            records,
            seats: seats.iter().map(seat).collect(),
            cards: cards.iter().filter_map(card).collect(),
        })
    }
}
