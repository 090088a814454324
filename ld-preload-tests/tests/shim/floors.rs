//! A booked share is a floor under the real shim. `share/tests/limiter/floors.rs` judges how exact that is.

use std::fs;

use ld_preload_tests::*;

const FLOOD: &str = "spin-kernel 1000 10";

fn start(machine: &TestMachine, flags: &str) -> Probe {
    let mut probe = machine.tenant(flags).cuda();
    probe.ok(FLOOD);
    probe
}

#[test]
fn a_booked_tenant_keeps_its_share_beside_unbooked_ones_that_came_before_and_after_it() {
    let machine = TestMachine::new("");
    let earlier = start(&machine, "--memory 1Gi");
    let booked = start(&machine, "--cores 70");
    let later = start(&machine, "--memory 1Gi");

    let card_time = CardTime::measure(&machine);

    card_time.assert_share("the booked tenant", &[booked.pid()], 70.0);
    for (name, probe) in [("the earlier tenant", earlier), ("the later tenant", later)] {
        card_time.assert_at_least(name, &[probe.pid()], 8.0);
        card_time.assert_at_most_plus_idle_time(name, &[probe.pid()], 15.0 + SHARE_MARGIN);
    }
}

#[test]
fn neither_high_priority_nor_a_share_from_a_variable_takes_a_tenant_below_its_booking() {
    let machine = TestMachine::new("");
    let booked = start(&machine, "--cores 60 --priority low");
    let high = start(&machine, "--memory 1Gi --priority high");
    let mut self_limited = machine.tenant("--memory 1Gi").with("ALIQUOT_CORES", "90").cuda();
    self_limited.ok(FLOOD);

    let card_time = CardTime::measure(&machine);

    card_time.assert_share("the booked tenant", &[booked.pid()], 60.0);
    card_time.assert_at_least("the others", &[high.pid(), self_limited.pid()], 25.0);
}

#[test]
fn an_unbooked_tenant_has_no_limiter_until_a_neighbour_appears_on_its_card() {
    let machine = TestMachine::new("--cards 16Gi,16Gi");
    let records = || fs::read_dir(machine.board()).map_or(0, Iterator::count);
    let _elsewhere = machine.tenant("--cores 30").with("CUDA_VISIBLE_DEVICES", "1").cuda();
    let mut unbooked = [(); 2].map(|()| machine.tenant("--memory 1Gi").cuda());
    unbooked.iter_mut().for_each(|probe| _ = probe.ok("timed 1000 200"));
    assert_eq!(records(), 1);

    let _booked = machine.tenant("--cores 30").cuda();

    eventually("both unbooked tenants have joined the board", || records() == 4);
}
