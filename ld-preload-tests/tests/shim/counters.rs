//! The shim's counters, from which `aliquot top` and the metrics come, agree with the simulated card's figures.

use std::fs;
use std::time::{Duration, Instant};

use aliquot_share::usage::{self, CardUsage};
use aliquot_simulator::CardIdentity;
use ld_preload_tests::*;

/// Reads a tenant's counters for the first card that it has used.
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
    // This allocation stays below the process's own peak, but sets a new peak for the tenant.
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
fn busy_time_matches_the_card_and_threads_that_wait_together_are_counted_once() {
    let machine = TestMachine::new("--cards 16Gi,16Gi");
    let over_share = machine.tenant("--cores 20");
    let under_share = machine.tenant("--cores 50").with("CUDA_VISIBLE_DEVICES", "1");
    let (mut busy_probes, mut light_probe) = ([over_share.cuda(), over_share.cuda()], under_share.cuda());
    let began = Instant::now();
    light_probe.ok("spin-kernel 2000 1 20000");
    // Each process gets two threads, so four threads wait for the same tokens.
    for probe in &mut busy_probes {
        probe.ok("spin-kernel 2000 1");
        probe.ok("spin-kernel 2000 1");
    }
    let mut clock = ProgressClock::start(&busy_probes.each_ref().map(|probe| probe.pid()));
    let card_busy = || Duration::from_nanos(machine.card(0).processes.iter().map(|it| it.busy_ns).sum());
    eventually("the tenant has had 600 ms of the card", || card_busy() > Duration::from_millis(600));

    // The card runs on while the counters are read, so it is read before and after them.
    let (unstalled, least) = (clock.elapsed(), card_busy() * 3 / 4);
    let usage = usage_of(&over_share);
    let (elapsed, most) = (began.elapsed(), card_busy() * 5 / 4);
    assert!((least..most).contains(&usage.busy.unwrap()), "{usage:?} against {least:?} to {most:?}");
    assert!((unstalled / 2..=elapsed).contains(&usage.throttled), "{usage:?} in {elapsed:?}");
    assert!(usage_of(&under_share).throttled < elapsed / 20, "{:?}", usage_of(&under_share));
}

#[test]
fn a_damaged_counters_file_does_not_affect_the_cap() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 1Gi");
    let mut old = tenant.cuda();
    fs::write(format!("{}.counters", tenant.variable("ALIQUOT_LEDGER")), "").unwrap();
    let mut new = tenant.cuda();
    [&mut old, &mut new].into_iter().for_each(|probe| _ = probe.ok("fill"));
    assert_eq!([machine.card(0).used_bytes, usage_of(&tenant).held.0], [1024 * MIB; 2]);
    assert!(new.stderr().contains("cannot keep counters"), "{}", new.stderr());
}
