//! The share that would fit one container.

use aliquot_share::Bytes;
use serde::Serialize;

use super::history::{Allotment, Record};

const MEMORY_STEP: u64 = 256 << 20;
const CORES_STEP: f64 = 5.0;
/// Less than this is what any busy start causes.
const THROTTLED_PERCENT: f64 = 1.0;

#[derive(Clone, Copy)]
pub struct Rules {
    /// What is added to the use, as a part of it.
    pub headroom: f64,
    pub least_seconds: f64,
    /// No advice is for more memory than this.
    pub largest_card: Option<Bytes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Fits,
    Oversized,
    NoShare,
    Refused,
    Throttled,
    RefusedAndThrottled,
    TooNew,
    Unused,
    NotEnforced,
}

impl Reason {
    pub fn text(self) -> &'static str {
        match self {
            Self::Fits => "fits",
            Self::Oversized => "has more than it uses",
            Self::NoShare => "has no share",
            Self::Refused => "was refused memory",
            Self::Throttled => "was throttled",
            Self::RefusedAndThrottled => "was refused memory and throttled",
            Self::TooNew => "too little history",
            Self::Unused => "never used its card",
            Self::NotEnforced => "its limit was not in force",
        }
    }
}

/// A tenant that has met either limit has not shown what it needs of the other, so nothing of its shrinks.
pub fn advise(record: &Record, rules: Rules) -> (Allotment, Reason) {
    let share = record.share;
    let roomy_memory = |Bytes(bytes)| {
        let steps = (bytes as f64 * (1.0 + rules.headroom) / MEMORY_STEP as f64).ceil() as u64;
        Bytes(steps.saturating_mul(MEMORY_STEP)).min(rules.largest_card.unwrap_or(Bytes(u64::MAX)))
    };
    // Rates are not exact, and a hair over a step is no reason for the next.
    let roomy_cores = |percent: f64| {
        ((percent * (1.0 + rules.headroom) / CORES_STEP - 0.01).ceil() * CORES_STEP).clamp(CORES_STEP, 100.0)
    };
    let more_memory = share.memory.map(|limit| roomy_memory(Bytes(limit.0.saturating_add(1))).max(limit));
    let more_cores = share.cores.map(|limit| roomy_cores(limit + 1.0).max(limit));

    match (record.was_refused, record.throttled_percent >= THROTTLED_PERCENT) {
        _ if share.memory.is_none() => (share, Reason::NoShare),
        _ if record.was_unenforced => (share, Reason::NotEnforced),
        (true, true) => (Allotment { memory: more_memory, cores: more_cores }, Reason::RefusedAndThrottled),
        (true, false) => (Allotment { memory: more_memory, ..share }, Reason::Refused),
        (false, true) => (Allotment { cores: more_cores, ..share }, Reason::Throttled),
        _ if record.seconds_seen < rules.least_seconds => (share, Reason::TooNew),
        _ if record.memory_peak == Bytes(0) => (share, Reason::Unused),
        _ => {
            let memory = roomy_memory(record.memory_peak).min(share.memory.unwrap_or(Bytes(u64::MAX)));
            let cores = share.cores.map(|limit| record.busy_percent.map_or(limit, roomy_cores).min(limit));
            let advised = Allotment { memory: Some(memory), cores };
            (advised, if advised == share { Reason::Fits } else { Reason::Oversized })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RULES: Rules = Rules { headroom: 0.2, least_seconds: 3600.0, largest_card: Some(Bytes(16 << 30)) };

    fn share(mib: u64, cores: f64) -> Allotment {
        Allotment { memory: Some(Bytes::from_mib(mib)), cores: Some(cores) }
    }

    #[test]
    fn only_a_tenant_that_was_watched_and_never_held_back_shrinks() {
        let idle = Record {
            share: share(8192, 50.0),
            seconds_seen: 7200.0,
            memory_peak: Bytes::from_mib(2000),
            busy_percent: Some(10.0),
            ..Record::default()
        };
        let but = |change: fn(&mut Record)| {
            let mut record = idle.clone();
            change(&mut record);
            advise(&record, RULES)
        };
        assert_eq!(but(|_| ()), (share(2560, 15.0), Reason::Oversized));
        assert_eq!(but(|it| it.was_refused = true), (share(9984, 50.0), Reason::Refused));
        assert_eq!(but(|it| it.throttled_percent = 30.0), (share(8192, 65.0), Reason::Throttled));
        assert_eq!(but(|it| it.seconds_seen = 60.0), (idle.share, Reason::TooNew));
        assert_eq!(but(|it| it.was_unenforced = true), (idle.share, Reason::NotEnforced));
        assert_eq!(but(|it| it.memory_peak = Bytes(0)), (idle.share, Reason::Unused));
        assert_eq!(
            but(|it| (it.memory_peak, it.busy_percent) = (Bytes(8 << 30), None)),
            (idle.share, Reason::Fits)
        );
        let whole =
            but(|it| (it.share, it.was_refused, it.throttled_percent) = (share(16000, 99.0), true, 5.0));
        assert_eq!(whole, (share(16384, 100.0), Reason::RefusedAndThrottled));
    }
}
