//! What the shim counts, against the card's own books.

use std::fs;
use std::time::{Duration, Instant};

use aliquot_share::usage::{self, CardUsage};
use aliquot_simulator::CardIdentity;
use ld_preload_tests::*;

fn usage_of(tenant: &Tenant) -> CardUsage {
    usage::read(tenant.variable("ALIQUOT_LEDGER").as_ref()).unwrap().cards.remove(0)
}

#[test]
fn the_peak_is_the_tenants_and_outlives_its_processes() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 4Gi");
    let (mut first, mut second) = (tenant.cuda(), tenant.cuda());
    let pieces = first.allocate("linear", 1000 * MIB);
    first.free(pieces);
    for kind in ["linear", "block", "pool", "module"] {
        second.allocate(kind, 192 * MIB).unwrap();
    }
    // Under its own peak, and over the tenant's.
    let pieces = first.allocate("linear", 400 * MIB);
    first.free(pieces);
    assert_eq!([first.allocate("linear", 4096 * MIB), second.allocate("block", 4096 * MIB)], [None; 2]);

    let usage = usage_of(&tenant);
    assert_eq!(
        (usage.uuid.to_string(), usage.held.0),
        (CardIdentity(0).uuid_text(), machine.card(0).used_bytes)
    );
    assert_eq!(Vec::from_iter(usage.holders.iter().map(|it| it.pid)), [first.pid(), second.pid()]);
    drop((first, second));
    let CardUsage { held, peak, refused, busy, .. } = usage_of(&tenant);
    assert_eq!((held.0, peak.0, refused, busy), (0, machine.card(0).peak_used_bytes, 2, None));
}

#[test]
fn a_request_that_the_card_itself_refuses_is_neither_a_peak_nor_a_refusal() {
    let machine = TestMachine::new("--cards 4Gi");
    let tenant = machine.tenant("--memory 4Gi");
    let (mut probe, mut neighbour) = (tenant.cuda(), machine.tenant("").cuda());
    neighbour.ok("fill");
    assert_eq!(probe.allocate("linear", 500 * MIB), None);
    assert_eq!((usage_of(&tenant).peak.mib(), usage_of(&tenant).refused), (300, 0));
}

#[test]
fn busy_time_is_the_cards_and_many_waiting_threads_count_once() {
    let _lock = lock_timed_tests();
    let machine = TestMachine::new("--cards 16Gi,16Gi");
    let (greedy, modest) =
        (machine.tenant("--cores 20"), machine.tenant("--cores 50").with("CUDA_VISIBLE_DEVICES", "1"));
    let (mut probes, mut under) = ([greedy.cuda(), greedy.cuda()], modest.cuda());
    let began = Instant::now();
    under.ok("spin-kernel 2000 1 20000");
    probes.iter_mut().for_each(|probe| (0..2).for_each(|_| _ = probe.ok("spin-kernel 2000 1")));
    std::thread::sleep(Duration::from_secs(2));

    let (usage, elapsed) = (usage_of(&greedy), began.elapsed());
    let busy = Duration::from_nanos(machine.card(0).processes.iter().map(|process| process.busy_ns).sum());
    assert!(usage.busy.unwrap().abs_diff(busy) < busy / 4, "{usage:?} against {busy:?}");
    assert!((elapsed / 2..=elapsed).contains(&usage.throttled), "{usage:?} in {elapsed:?}");
    assert!(usage_of(&modest).throttled < elapsed / 20, "{:?}", usage_of(&modest));
}

#[test]
fn spoiled_counters_cost_only_the_figures() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 1Gi");
    let mut old = tenant.cuda();
    fs::write(format!("{}.counters", tenant.variable("ALIQUOT_LEDGER")), "").unwrap();
    let mut new = tenant.cuda();
    [&mut old, &mut new].into_iter().for_each(|probe| _ = probe.ok("fill"));
    assert_eq!([machine.card(0).used_bytes, usage_of(&tenant).held.0], [1024 * MIB; 2]);
    assert!(new.stderr().contains("cannot keep counters"), "{}", new.stderr());
}
