//! Random calls, failures and kills over several processes of one tenant. `SEED=N` plays one game.

use std::path::Path;

use aliquot_share::ledger::Ledger;
use ld_preload_tests::*;

use crate::memory_kinds::{RESERVED_FIRST, UNDONE};

const CAP: u64 = 2048 * MIB;
const PROCESSES: usize = 3;
const STEPS: usize = 400;
/// What can still be given back after the process's first context has gone.
const LASTING: [&str; 7] = ["async", "pool", "destroyed-pool", "block", "mapped", "retained", "context"];

struct Player {
    probe: Probe,
    has_context: bool,
    held: Vec<(&'static str, u64)>,
}

impl Player {
    fn start(tenant: &Tenant, random: &mut fastrand::Rng) -> Self {
        let failures = random.choice(["", "7", "13"]).unwrap();
        let route = random.choice(Route::ALL).unwrap();
        let mut probe = tenant.with("SIMULATED_GPU_FAIL_EVERY", failures).probe(route);
        probe.ok("init");
        Self { probe, has_context: false, held: Vec::new() }
    }

    /// Makes one move, and says what it was.
    fn play(&mut self, random: &mut fastrand::Rng) -> String {
        match random.usize(..100) {
            _ if !self.has_context => {
                self.has_context = self.probe.status("context 0") == 0;
                "context".into()
            }
            0..3 => {
                self.probe.ok("destroy");
                self.held.retain(|(kind, _)| LASTING.contains(kind));
                self.has_context = false;
                "destroy".into()
            }
            3..8 => format!("trim {:?}", self.probe.ok("trim")),
            8..10 => format!("fork {:?}", self.probe.ok("fork 1 1")),
            10..12 => format!("free of no allocation {}", self.probe.status("free 4096")),
            12..45 if !self.held.is_empty() => {
                let (kind, token) = self.held.swap_remove(random.usize(..self.held.len()));
                self.probe.free([token]);
                format!("free-token {kind}")
            }
            _ => {
                let kind = *random.choice([&RESERVED_FIRST[..], &UNDONE[..]].concat().leak()).unwrap();
                let most = random.choice([MIB, 40 * MIB, 400 * MIB]).unwrap();
                let bytes = random.u64(4096..most);
                self.held.extend(self.probe.allocate(kind, bytes).map(|token| (kind, token)));
                format!("take {kind} {bytes}")
            }
        }
    }
}

fn play(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let machine = TestMachine::new(random.choice(["", "--host-pids"]).unwrap());
    let tenant = machine.tenant("--memory 2Gi");
    let mut players = Vec::from_iter((0..PROCESSES).map(|_| Player::start(&tenant, &mut random)));
    let ledger = Ledger::open(Path::new(tenant.variable("ALIQUOT_LEDGER"))).unwrap();
    let card =
        ledger.card(u128::from_str_radix(&machine.card(0).uuid[4..].replace('-', ""), 16).unwrap()).unwrap();

    let mut moves = Vec::new();
    for _ in 0..STEPS {
        let turn = random.usize(..PROCESSES);
        if random.usize(..40) == 0 {
            players[turn].probe.send(&format!("churn {}", random.u64(1..100 * MIB)));
            players[turn] = Player::start(&tenant, &mut random);
            moves.push(format!("{turn}: killed"));
        } else {
            moves.push(format!("{turn}: {}", players[turn].play(&mut random)));
        }

        ledger.forget_the_dead();
        let on_card = machine.card(0);
        let mut booked =
            Vec::from_iter(ledger.holders(card).iter().map(|holder| (holder.pid, holder.held.0)));
        let holding = on_card.processes.iter().filter(|process| process.memory_bytes > 0);
        let mut held = Vec::from_iter(holding.map(|process| (process.pid.unwrap(), process.memory_bytes)));
        booked.sort();
        held.sort();
        let story = || format!("SEED={seed}, after {:#?}", &moves[moves.len().saturating_sub(8)..]);
        assert_eq!(booked, held, "{}", story());
        assert!(on_card.used_bytes <= CAP, "{} MiB; {}", on_card.used_bytes / MIB, story());
    }
}

#[test]
fn the_ledger_equals_the_card_after_every_step() {
    match std::env::var("SEED") {
        Ok(seed) => play(seed.parse().expect("SEED is a number")),
        Err(_) => (0..40).for_each(play),
    }
}
