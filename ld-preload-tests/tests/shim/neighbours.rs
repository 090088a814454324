//! What tenants on one card do for each other: exact shares, bursts and priority.

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use ld_preload_tests::*;

fn spinning(rig: &Rig, flags: &str, work: &str) -> Probe {
    let mut probe = rig.tenant(flags).cuda();
    probe.ok(work);
    probe
}

fn signal(probe: &Probe, name: &str) {
    stdout_of(Command::new("sh").args(["-c", &format!("kill -{name} {}", probe.pid())]));
}

#[test]
fn competing_tenants_get_their_shares_with_no_samples() {
    let _turn = wall_clock_turn();
    let rig = Rig::new("--no-process-samples");
    let small = spinning(&rig, "--cores 30", "spin-kernel 20000 1");
    let large = spinning(&rig, "--cores 70", "spin-kernel 400 0");
    assert_shares(&rig, &[("small", vec![small.pid()], 30.0), ("large", vec![large.pid()], 70.0)]);
}

#[test]
fn a_burst_takes_an_idle_card_and_gives_it_back() {
    let _turn = wall_clock_turn();
    let rig = Rig::new("");
    let mut owner = rig.tenant("--cores 70").cuda();
    let borrower = spinning(&rig, "--cores 30 --burst", "spin-kernel 1000 0");
    assert_shares(&rig, &[("alone", vec![borrower.pid()], 98.0)]);

    owner.ok("spin-kernel 1000 0");
    assert_shares(&rig, &[("borrower", vec![borrower.pid()], 30.0), ("owner", vec![owner.pid()], 70.0)]);
}

#[test]
fn low_priority_stands_back_while_high_priority_works_and_not_once_it_is_stopped() {
    let _turn = wall_clock_turn();
    let rig = Rig::new("");
    let server = spinning(&rig, "--priority high", "spin-kernel 1000 0");
    let trainer = spinning(&rig, "--priority low", "spin-kernel 900 50");
    assert_shares(&rig, &[("beside the server", vec![trainer.pid()], 5.0)]);

    signal(&server, "STOP");
    // Its queue is short, so how near it comes to 100 depends on how fast this machine wakes a thread.
    eventually("the trainer has most of the card", || rig.busy_percent((0, trainer.pid())) > 70.0);
}

#[test]
fn nothing_on_the_board_crashes_or_stalls_a_tenant() {
    let _turn = wall_clock_turn();
    let rig = Rig::new("");
    let mut neighbour = spinning(&rig, "--cores 50 --priority high", "timed 1000 1");
    let notice = fs::read_dir(rig.board()).unwrap().next().unwrap().unwrap().path();
    let named = |ending: &str| notice.with_extension(ending);
    fs::create_dir(named("folder")).unwrap();
    std::os::unix::fs::symlink("/dev/zero", named("link")).unwrap();
    stdout_of(Command::new("mkfifo").arg(named("pipe")));

    // It keeps its format mark and its lock, so readers take it for a living process's.
    signal(&neighbour, "STOP");
    let mut bytes = fs::read(&notice).unwrap();
    bytes[8..].fill(0xff);
    fs::write(&notice, bytes).unwrap();
    let tenant = spinning(&rig, "--cores 30 --priority low", "spin-kernel 1000 5");
    assert_shares(&rig, &[("beside nonsense", vec![tenant.pid()], 30.0)]);

    fs::write(&notice, "").unwrap();
    signal(&neighbour, "CONT");
    // Its own thread finds the notice cut short before a launch does.
    sleep(Duration::from_millis(300));
    neighbour.ok("timed 1000 10");
    let before = rig.process(&tenant).busy_ns;
    sleep(Duration::from_secs(1));
    assert!(rig.process(&tenant).busy_ns > before + 100_000_000);
}

#[test]
fn burst_and_priority_are_refused_where_they_cannot_work() {
    let rig = Rig::new("");
    for (words, cause) in [
        ("run --burst -- true", "--cores"),
        ("run --cores 30 --burst true -- echo", "--burst=true"),
        ("run --priority urgent -- true", "\"high\""),
        ("docker --cores 30 --burst -- run image", "need `aliquot run`"),
        ("docker --priority LOW -- run image", "need `aliquot run`"),
    ] {
        let (_, complaint) = failure_of(&mut rig.aliquot(words));
        assert!(complaint.contains(cause), "{words}: {complaint}");
    }
}
