//! Only the host's monotonic clock decides how much time a tenant gets.

use aliquot_simulator::Machine;
use ld_preload_tests::*;

#[test]
fn a_step_of_the_wall_clock_neither_ends_a_burst_nor_hides_a_neighbour() {
    let machine = TestMachine::new("");
    let (simulator, tenant) =
        (Machine::open(&machine.machine_dir()).unwrap(), machine.tenant("--cores 20 --burst"));
    let clock = compile("wall_clock.c", "wall-clock.so", &["-shared", "-fPIC"]);
    let preloads = format!("{}:{}", clock.display(), tenant.variable("LD_PRELOAD"));
    let (mut unmanaged, mut probe) = (machine.tenant("").cuda(), tenant.with("LD_PRELOAD", &preloads).cuda());
    probe.ok("spin-kernel 1000 0");
    let step_back = || {
        simulator.session().step_wall_clock(-3600);
        probe.signal("WINCH");
    };

    step_back();
    CardTime::measure(&machine).assert_share("the tenant beside an idle process", &[probe.pid()], 98.0);

    step_back();
    unmanaged.ok("spin-kernel 1000 0");
    let card_time = CardTime::measure(&machine);
    card_time.assert_at_most_plus_idle_time(
        "the tenant beside a busy one",
        &[probe.pid()],
        20.0 + SHARE_MARGIN,
    );
}

#[test]
#[ignore = "needs root, to make time namespaces"]
fn processes_in_different_time_namespaces_have_one_share() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--cores 30");
    let mut ahead = tenant.command("unshare");
    ahead.args(["--time", "--monotonic", "100000", "--kill-child"]).arg(probe_program(Route::DLSYM));
    let mut probes = [tenant.cuda(), Probe::start(&mut ahead).with_context()];
    let pids = probes.each_mut().map(|probe| {
        probe.ok("spin-kernel 2000 5");
        probe.ok("pid")[0] as u32
    });
    assert_shares(&machine, &[("the tenant", pids.to_vec(), 30.0)]);
}
