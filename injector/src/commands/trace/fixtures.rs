//! Builds the lines of a trace for this folder's tests. The lines are those of process 7 on the card `GPU-1`, and
//! each `ms` is the time since that process's limiter started.

use aliquot_share::limiter::{CardLoad, CardReading, Event, Qos, Reason, Snapshot, TraceLine};
use aliquot_share::time::{MICROSECOND, MILLISECOND, Nanos, SECOND};

use super::figures::Process;
use super::read;
use super::summary::Summary;

pub fn summarise(text: &str) -> Summary {
    Summary::new(vec![read::from_reader("it", text.as_bytes()).unwrap()])
}

/// Returns the figures of a trace that must have exactly one process.
pub fn only_process(text: &str) -> Process {
    let mut processes = summarise(text).processes;
    assert_eq!(processes.len(), 1);
    processes.remove(0)
}

fn line_at(at: Nanos, event: Event) -> String {
    format!("{}\n", TraceLine { pid: 7, card: "GPU-1".into(), at, event })
}

fn line(ms: u64, event: Event) -> String {
    line_at(1000 * SECOND + ms * MILLISECOND, event)
}

pub fn limits(ms: u64, cores: Option<f64>) -> String {
    line(ms, Event::Limits { version: "9.9.9".into(), cores, qos: Qos::default() })
}

pub fn wait(ms: u64, reason: Reason, length_ms: u64) -> String {
    line(ms, Event::Wait { reason, length: length_ms * MILLISECOND, cost: 0, queued: 0 })
}

pub fn timing(ms: u64, code: usize, is_clean: bool, charged_us: u64, cost_us: u64) -> String {
    let (charged, cost) = (charged_us * MICROSECOND, cost_us * MICROSECOND);
    line(ms, Event::Timing { code, length: cost, is_clean, charged, cost, estimate: cost })
}

pub fn reading(ms: u64, sampled: Option<Vec<u32>>) -> String {
    line(ms, Event::Nvml { reading: CardReading { sampled, ..CardReading::default() } })
}

/// Returns a snapshot that covers 200 ms at 30% of the card, with `change` applied to it.
pub fn snapshot(ms: u64, change: impl Fn(&mut Snapshot)) -> String {
    let mut snapshot = Snapshot {
        length: 200 * MILLISECOND,
        charged: 60 * MILLISECOND as i64,
        launches: 100,
        load: CardLoad { utilisation: Some(31), ..CardLoad::default() },
        ..Snapshot::default()
    };
    change(&mut snapshot);
    line(ms, Event::Snapshot(snapshot))
}

/// Returns ten seconds of a process that is alone and held to 30%, with `change` applied to each snapshot.
pub fn steady(change: impl Fn(&mut Snapshot)) -> String {
    let first = snapshot(0, |first| *first = Snapshot { length: 400 * MILLISECOND, ..Snapshot::default() });
    let period =
        |ms| wait(ms, Reason::Tokens, 140) + &timing(ms, 0xa, true, 600, 600) + &snapshot(ms, &change);
    limits(0, Some(30.0)) + &first + &String::from_iter((1..=50).map(|count| period(200 * count)))
}

/// Returns one of four kinds of event, in which every number is `a` or `b`.
pub fn event_with_numbers(kind: u8, at: Nanos, a: u64, b: u64) -> String {
    let load = CardLoad { utilisation: Some(a as u32), unmanaged: b as u32, ..CardLoad::default() };
    let event = match kind {
        0 => Event::Limits { version: "1".into(), cores: Some(a as i64 as f64 * 1e280), qos: Qos::default() },
        1 => Event::Wait { reason: Reason::Tokens, length: a, cost: b, queued: b },
        2 => Event::Timing { code: 1, length: a, is_clean: false, charged: a, cost: b, estimate: b },
        _ => Event::Snapshot(Snapshot {
            length: a,
            charged: b as i64,
            launches: b,
            shortfall: b,
            others_shortfall: a,
            neighbours: b as usize,
            correction: b as i64,
            load,
            ..Snapshot::default()
        }),
    };
    line_at(at, event)
}
