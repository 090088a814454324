//! `aliquot top` gives every tenant a busy figure, and shows a tenant that falls short with whoever took its time.
//!
//! A second's figures are coarse, and a busy host disturbs them. So each test repeats `top` until one second agrees
//! with the simulated card's own figures.

use std::process::Command;

use aliquot_share::attribution::{FullStatus, TakerKind, TenantTime};
use ld_preload_tests::*;

const FLAT_OUT: &str = "spin-kernel 1000 0";

/// Runs `top --json` until `is_expected` accepts its status, given what the card did meanwhile. Returns that status.
#[track_caller]
fn await_status(
    machine: &TestMachine,
    mut top: Command,
    is_expected: impl Fn(&FullStatus, &CardTime) -> bool,
) -> FullStatus {
    let mut printed = String::new();
    eventually("top shows the expected figures", || {
        let card_time = CardTime::during(machine, || printed = stdout_of(&mut top));
        let status: FullStatus = serde_json::from_str(&printed).unwrap();
        println!("{}", serde_json::to_string(&status).unwrap());
        is_expected(&status, &card_time)
    });
    serde_json::from_str(&printed).unwrap()
}

fn time_of(status: &FullStatus, name: &str) -> TenantTime {
    status.tenants.iter().find(|tenant| tenant.status.name == name).unwrap().time
}

fn is_near(shown: Option<f64>, expected: f64) -> bool {
    shown.is_some_and(|shown| (shown - expected).abs() <= SHARE_MARGIN)
}

/// Returns whether a tenant's busy figure agrees with what its process received, which must be more than nothing.
fn shows_busy_time(status: &FullStatus, card_time: &CardTime, name: &str, probe: &Probe) -> bool {
    let (shown, received) = (time_of(status, name).busy_percent, card_time.percent(&[probe.pid()]));
    shown > Some(SHARE_MARGIN) && is_near(shown, received)
}

fn working(mut probe: Probe, work: &str) -> Probe {
    probe.ok(work);
    probe
}

#[test]
fn a_tenant_that_unmanaged_processes_keep_short_is_shown_with_their_names() {
    for flags in ["", "--samples none"] {
        let machine = TestMachine::new(flags);
        let server = working(machine.run("--name server --cores 70").with_context(), FLAT_OUT);
        let outsiders = [(); 2].map(|()| working(machine.tenant("").cuda(), FLAT_OUT));
        let pids = outsiders.each_ref().map(|outsider| outsider.pid());

        let status = await_status(&machine, machine.aliquot("top --json"), |status, card_time| {
            let (time, card) = (time_of(status, "server"), &status.cards[0].time);
            is_near(time.missed_percent, 70.0 - card_time.percent(&[server.pid()]))
                && is_near(card.unmanaged_percent, card_time.percent(&pids) + SHARE_MARGIN / 2.0)
                && card.takers.len() == 2
        });
        assert_eq!(time_of(&status, "server").is_short, Some(true));
        for taker in &status.cards[0].time.takers {
            assert_eq!((taker.kind, taker.command.as_deref()), (TakerKind::Unmanaged, Some("probe")));
            assert!(pids.contains(&taker.pid.unwrap()), "{taker:?}");
        }
        eventually("the table names both processes", || {
            let table = stdout_of(&mut machine.aliquot("top --once"));
            println!("{table}");
            let is_named = |pid: &u32| table.contains(&format!("probe (PID {pid}) took"));
            table.contains("SHORT of its booking by") && pids.iter().all(is_named)
        });
    }
}

#[test]
fn beside_tenants_with_only_memory_nobody_is_short_and_each_has_a_busy_figure() {
    let machine = TestMachine::new("");
    // The first of these starts with no limiter, and is timed once it has a neighbour.
    let runs = [("early", "--memory 1Gi"), ("server", "--cores 70"), ("late", "--memory 1Gi")].map(
        |(name, share)| {
            (name, working(machine.run(&format!("--name {name} {share}")).with_context(), FLAT_OUT))
        },
    );

    let status = await_status(&machine, machine.aliquot("top --json"), |status, card_time| {
        runs.iter().all(|(name, probe)| shows_busy_time(status, card_time, name, probe))
            && time_of(status, "server").is_short == Some(false)
    });
    assert_eq!(status.cards[0].time.takers, []);
    assert_eq!(["early", "late"].map(|name| time_of(&status, name).missed_seconds), [None; 2]);
}

#[test]
fn a_lone_tenant_with_only_memory_has_a_busy_figure_whatever_the_drivers_samples() {
    for flags in ["", "--samples none", "--pids mixed", "--pids host"] {
        let machine = TestMachine::new(flags);
        let probe =
            working(machine.run("--name lone --memory 1Gi").with_context(), "spin-kernel 4000 1 6000");
        let status = await_status(&machine, machine.aliquot("top --json"), |status, card_time| {
            shows_busy_time(status, card_time, "lone", &probe)
        });
        assert!(time_of(&status, "lone").is_busy_estimated, "{flags}");
        assert_eq!(status.cards[0].time.unmanaged_percent, Some(0.0), "{flags}");
    }
}

#[test]
fn inside_a_tenant_that_is_no_longer_timed_top_still_has_a_busy_figure() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 1Gi");
    let neighbour = machine.tenant("--cores 30").cuda();
    working(tenant.cuda(), "timed 1000 1");
    drop(neighbour);

    let probe = working(tenant.cuda(), "spin-kernel 4000 1 6000");
    let mut top = tenant.command(release_binary("aliquot"));
    top.args(["top", "--json"]);
    let status = await_status(&machine, top, |status, card_time| {
        shows_busy_time(status, card_time, "this run", &probe)
    });
    assert!(status.tenants[0].status.busy_seconds.is_some() && status.tenants[0].time.is_busy_estimated);
}

#[test]
fn on_an_overbooked_card_all_are_shown_as_short_for_that_reason() {
    let machine = TestMachine::new("");
    let _runs = ["--name a --cores 80", "--name b --cores 60"]
        .map(|it| working(machine.run(it).with_context(), FLAT_OUT));
    let status = await_status(&machine, machine.aliquot("top --json"), |status, _| {
        status.tenants.iter().all(|tenant| tenant.time.is_short == Some(true))
    });
    let takers = Vec::from_iter(status.cards[0].time.takers.iter().map(|taker| (taker.kind, taker.percent)));
    assert_eq!(takers, [(TakerKind::Overbooking, 40.0)]);
}

#[test]
fn only_a_booked_tenant_has_a_file_of_missed_time_and_it_goes_with_the_ledger() {
    let machine = TestMachine::new("");
    let [booked, unbooked] = ["--cores 30", "--memory 1Gi"].map(|share| machine.tenant(share));
    let file =
        |tenant: &Tenant| std::path::PathBuf::from(format!("{}.missed", tenant.variable("ALIQUOT_LEDGER")));
    let [mut probe, other] = [&booked, &unbooked].map(|tenant| working(tenant.cuda(), "timed 1000 1"));
    assert_eq!([&booked, &unbooked].map(|tenant| file(tenant).exists()), [true, false]);

    // The shim has the file mapped, so its next write to the truncated file raises SIGBUS.
    std::fs::write(file(&booked), "").unwrap();
    probe.ok("timed 10000 3");
    let late = working(booked.cuda(), "timed 1000 1");
    assert!(late.stderr().contains("cannot report whether this tenant falls short"), "{}", late.stderr());

    drop((probe, other, late));
    machine.tenant("--memory 1Gi");
    assert!(!file(&booked).exists());
}
