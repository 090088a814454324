//! Random calls, driver failures and kills in several processes of one tenant. After every step, the ledger must
//! agree with the card. `SEED=N` repeats one run.

use std::path::Path;

use aliquot_share::ledger::Ledger;
use ld_preload_tests::*;

use crate::memory_kinds::{MEASURED_AFTERWARDS, RESERVED_FIRST};

const CAP: u64 = 2048 * MIB;
const PROCESSES: usize = 3;
const STEPS: usize = 400;
/// The kinds of memory that can still be freed after the context that allocated them is destroyed.
const OUTLIVE_THEIR_CONTEXT: [&str; 7] =
    ["async", "pool", "destroyed-pool", "block", "mapped", "retained", "context"];

/// One process of the tenant, with the kind and the token of each allocation that it holds.
struct Worker {
    probe: Probe,
    has_context: bool,
    held: Vec<(&'static str, u64)>,
}

impl Worker {
    fn start(tenant: &Tenant, random: &mut fastrand::Rng) -> Self {
        // In some processes, every seventh or thirteenth request for memory fails in the driver.
        let failures = random.choice(["", "7", "13"]).unwrap();
        let route = random.choice(Route::ALL).unwrap();
        let mut probe = tenant.with("SIMULATED_GPU_FAIL_EVERY", failures).probe(route);
        probe.ok("init");
        Self { probe, has_context: false, held: Vec::new() }
    }

    /// Makes one random call, and returns a description of it.
    fn step(&mut self, random: &mut fastrand::Rng) -> String {
        match random.usize(..100) {
            _ if !self.has_context => {
                self.has_context = self.probe.status("context 0") == 0;
                "context".into()
            }
            0..3 => {
                self.probe.ok("destroy");
                self.held.retain(|(kind, _)| OUTLIVE_THEIR_CONTEXT.contains(kind));
                self.has_context = false;
                "destroy".into()
            }
            3..8 => format!("trim {:?}", self.probe.ok("trim")),
            8..10 => format!("fork {:?}", self.probe.ok("fork 1 1")),
            10..12 => format!("free of an invalid address {}", self.probe.status("free 4096")),
            12..45 if !self.held.is_empty() => {
                let (kind, token) = self.held.swap_remove(random.usize(..self.held.len()));
                self.probe.free([token]);
                format!("free {kind}")
            }
            _ => {
                let kind =
                    *random.choice([&RESERVED_FIRST[..], &MEASURED_AFTERWARDS[..]].concat().leak()).unwrap();
                let most = random.choice([MIB, 40 * MIB, 400 * MIB]).unwrap();
                let bytes = random.u64(4096..most);
                self.held.extend(self.probe.allocate(kind, bytes).map(|token| (kind, token)));
                format!("allocate {kind} {bytes}")
            }
        }
    }
}

fn run_with_seed(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let machine = TestMachine::new(random.choice(["", "--host-pids"]).unwrap());
    let tenant = machine.tenant("--memory 2Gi");
    let mut workers = Vec::from_iter((0..PROCESSES).map(|_| Worker::start(&tenant, &mut random)));
    let ledger = Ledger::open(Path::new(tenant.variable("ALIQUOT_LEDGER"))).unwrap();
    let card =
        ledger.card(u128::from_str_radix(&machine.card(0).uuid[4..].replace('-', ""), 16).unwrap()).unwrap();

    let mut history = Vec::new();
    for _ in 0..STEPS {
        let chosen = random.usize(..PROCESSES);
        if random.usize(..40) == 0 {
            // Replacing the worker kills its process, which is then in the middle of allocating and freeing.
            workers[chosen].probe.send(&format!("churn {}", random.u64(1..100 * MIB)));
            workers[chosen] = Worker::start(&tenant, &mut random);
            history.push(format!("{chosen}: killed"));
        } else {
            history.push(format!("{chosen}: {}", workers[chosen].step(&mut random)));
        }

        ledger.reap();
        let on_card = machine.card(0);
        let mut in_ledger =
            Vec::from_iter(ledger.holders(card).iter().map(|holder| (holder.pid, holder.held.0)));
        let holding = on_card.processes.iter().filter(|process| process.memory_bytes > 0);
        let mut held = Vec::from_iter(holding.map(|process| (process.pid.unwrap(), process.memory_bytes)));
        in_ledger.sort();
        held.sort();
        let context = || format!("SEED={seed}, after {:#?}", &history[history.len().saturating_sub(8)..]);
        assert_eq!(in_ledger, held, "{}", context());
        assert!(on_card.used_bytes <= CAP, "{} MiB; {}", on_card.used_bytes / MIB, context());
    }
}

#[test]
fn the_ledger_equals_the_card_after_every_step() {
    match std::env::var("SEED") {
        Ok(seed) => run_with_seed(seed.parse().expect("SEED is a number")),
        Err(_) => (0..40).for_each(run_with_seed),
    }
}
