//! Whatever a neighbour writes in its activity record, the limiter does not panic, and lets a launch go before long.

#![no_main]

use std::cell::Cell;
use std::sync::atomic::AtomicU64;

use aliquot_share::Priority;
use aliquot_share::limiter::{
    BoardFile, CardReading, Heading, History, Host, Identity, LaunchKey, Limiter, LimiterConfig, Peer, Qos,
    Ran, Request, Spent, Step, TimingId, TokenBucket,
};
use aliquot_share::time::{MILLISECOND, Nanos, SECOND};

const START: Nanos = 1000 * SECOND;

/// A process whose neighbours wrote their records once, and whose kernels take a millisecond.
struct Process {
    now: Cell<Nanos>,
    records: Vec<(Vec<u8>, Vec<u8>)>,
    timing: Cell<Option<TimingId>>,
}

impl Host for Process {
    fn now(&self) -> Nanos {
        self.now.get()
    }

    fn recall_budgets(&self) {}

    fn finished_timings(&self) -> Option<Vec<(TimingId, Option<Ran>)>> {
        let ran = Ran { span: (self.now() - MILLISECOND, self.now()), was_idle: true };
        Some(Vec::from_iter(self.timing.take().map(|timing| (timing, Some(ran)))))
    }

    fn peers(&self, _: bool) -> Vec<Peer> {
        let read = |(record, extension): &(Vec<u8>, Vec<u8>)| {
            Some(Peer::new(Heading::read(record, self.now())?, extension, self.now()))
        };
        self.records.iter().filter_map(read).collect()
    }

    fn read_card(&self, managed: usize) -> CardReading {
        CardReading {
            utilisation: Some(50),
            sampled: Some(vec![5]),
            listed: Some(managed),
            has_hidden: false,
        }
    }

    fn identity(&self) -> Option<Identity> {
        Some(Identity { pid_namespace: 1, driver_pid: 1 })
    }

    fn is_collective(&self, _: usize) -> bool {
        false
    }
}

/// A word of a record. Random words would almost never be instants near the present, or the largest values.
type Word = (u8, i64);

fn to_bytes(format: &[u8; 8], words: &[Word]) -> Vec<u8> {
    let value = |&(kind, number): &Word| match kind % 4 {
        0 => START.wrapping_add_signed(number % (SECOND as i64 / 4)),
        1 => (number % 1000) as u64,
        2 => number as u64 % 4,
        _ => number as u64,
    };
    format.iter().copied().chain(words.iter().map(value).flat_map(u64::to_le_bytes)).collect()
}

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<([Word; 11], [Word; 35])>)| {
    let (flags, neighbours) = input;
    let encode = |(record, extension): &([Word; 11], [Word; 35])| {
        (to_bytes(b"aliqnot1", record), to_bytes(b"aliqext1", extension))
    };
    let records = Vec::from_iter(neighbours.iter().take(3).map(encode));
    records.iter().for_each(|(record, _)| drop(History::read(record, START, START - SECOND)));
    let host = Process { now: Cell::new(START), records, timing: Cell::new(None) };

    let (own, paid_until, is_booked) = (Box::<BoardFile>::default(), AtomicU64::new(0), flags & 1 != 0);
    let priority = [Priority::Low, Priority::High, Priority::Normal][usize::from(flags >> 2) % 3];
    let config = LimiterConfig {
        buckets: is_booked
            .then(|| TokenBucket::new(&paid_until, "30".parse().unwrap()))
            .into_iter()
            .collect(),
        is_booked,
        qos: Qos { burst: flags & 2 != 0, priority },
        record: &own.record,
        extension: Some(&own.extension),
        is_traced: false,
    };
    let limiter = Limiter::new(config, 1);
    for _ in 0..40 {
        let mut request = Request::new(LaunchKey { code: 1, variant: Some(1) }, 0, Spent::default());
        request.can_collect = true;
        let asked_at = host.now();
        loop {
            limiter.tick(&host);
            match limiter.admit(&host, &mut request) {
                Step::Go(admission) => break host.timing.set(admission.timing),
                Step::Wait { length, marker, .. } => {
                    host.timing.set(marker);
                    host.now.set(host.now() + length.max(MILLISECOND));
                }
            }
            assert!(
                host.now() < asked_at + 2 * SECOND,
                "a record that is never written again holds a launch back"
            );
        }
        host.now.set(host.now() + MILLISECOND);
    }
});
