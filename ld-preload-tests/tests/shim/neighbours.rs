//! What tenants on one card do for each other: exact shares, bursts and priority.

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use ld_preload_tests::*;

fn spinning(machine: &TestMachine, flags: &str, work: &str) -> Probe {
    let mut probe = machine.tenant(flags).cuda();
    probe.ok(work);
    probe
}

fn signal(probe: &Probe, name: &str) {
    stdout_of(Command::new("sh").args(["-c", &format!("kill -{name} {}", probe.pid())]));
}

#[test]
fn competing_tenants_get_their_shares_with_no_samples() {
    let _lock = lock_timed_tests();
    let machine = TestMachine::new("--no-process-samples");
    let small = spinning(&machine, "--cores 30", "spin-kernel 20000 1");
    let large = spinning(&machine, "--cores 70", "spin-kernel 400 0");
    assert_shares(&machine, &[("small", vec![small.pid()], 30.0), ("large", vec![large.pid()], 70.0)]);
}

/// The percentage of the card's time that each load's own work takes, when all run together.
fn replay(machine: &TestMachine, loads: &[(&str, u32)], has_board: bool) -> Vec<f64> {
    let start = |&(name, cores): &(&str, u32)| {
        let mut command = machine.aliquot(&format!("run --cores {cores} --"));
        if !has_board {
            command.env("ALIQUOT_BOARD", tempfile::tempdir_in(machine.scratch()).unwrap().keep());
        }
        command.arg(release_binary("aliquot")).args([
            "load",
            name,
            "--warm-up",
            "1.5",
            "--seconds",
            "3",
            "--json",
        ]);
        command.stdout(std::process::Stdio::piped()).spawn().unwrap()
    };
    let received = |load: std::process::Child| {
        let output = String::from_utf8(load.wait_with_output().unwrap().stdout).unwrap();
        let total: serde_json::Value = serde_json::from_str(output.lines().last().unwrap()).unwrap();
        total["card_percent"].as_f64().unwrap()
    };
    Vec::from_iter(loads.iter().map(start)).into_iter().map(received).collect()
}

#[test]
fn a_trainer_and_a_matrix_product_get_their_shares_with_a_board_and_without() {
    let _lock = lock_timed_tests();
    for has_board in [true, false] {
        let received = replay(&TestMachine::new(""), &[("gpt_train", 15), ("matmul", 60)], has_board);
        assert!(
            (received[0] - 15.0).abs() < 6.0 && (received[1] - 60.0).abs() < 6.0,
            "{has_board}: {received:?}"
        );
    }
}

#[test]
fn nvml_is_polled_by_one_process_and_for_samples_only_beside_an_unmanaged_one() {
    let _lock = lock_timed_tests();
    let machine = TestMachine::new("");
    let _tenants = [(); 6].map(|()| spinning(&machine, "--cores 10", "spin-kernel 5000 0"));
    let calls_in_two_seconds = || {
        sleep(Duration::from_secs(1));
        let before = machine.card(0);
        sleep(Duration::from_secs(2));
        let after = machine.card(0);
        (after.sample_calls - before.sample_calls, after.process_list_calls - before.process_list_calls)
    };
    // A reading asks for two lists. Each process polling for itself would make six times as many calls.
    let (samples, lists) = calls_in_two_seconds();
    assert!(samples == 0 && (1..=30).contains(&lists), "{samples} and {lists}");
    let _unmanaged = spinning(&machine, "", "spin-kernel 5000 0");
    let (samples, _) = calls_in_two_seconds();
    assert!((1..=15).contains(&samples), "{samples}");
}

#[test]
fn a_burst_takes_an_idle_card_and_gives_it_back() {
    let _lock = lock_timed_tests();
    let machine = TestMachine::new("");
    let mut owner = machine.tenant("--cores 70").cuda();
    let borrower = spinning(&machine, "--cores 30 --burst", "spin-kernel 1000 0");
    assert_shares(&machine, &[("alone", vec![borrower.pid()], 98.0)]);

    owner.ok("spin-kernel 1000 0");
    assert_shares(&machine, &[("borrower", vec![borrower.pid()], 30.0), ("owner", vec![owner.pid()], 70.0)]);
}

#[test]
fn low_priority_stands_back_while_high_priority_works_and_not_once_it_is_stopped() {
    let _lock = lock_timed_tests();
    let machine = TestMachine::new("");
    let server = spinning(&machine, "--priority high", "spin-kernel 1000 0");
    let trainer = spinning(&machine, "--priority low", "spin-kernel 900 50");
    assert_shares(&machine, &[("beside the server", vec![trainer.pid()], 5.0)]);

    signal(&server, "STOP");
    // Its queue is short, so how near it comes to 100 depends on how fast this machine wakes a thread.
    eventually("the trainer has most of the card", || machine.busy_percent((0, trainer.pid())) > 70.0);
}

#[test]
fn nothing_on_the_board_crashes_or_stalls_a_tenant() {
    let _lock = lock_timed_tests();
    let machine = TestMachine::new("");
    let mut neighbour = spinning(&machine, "--cores 50 --priority high", "timed 1000 1");
    let notice = fs::read_dir(machine.board()).unwrap().next().unwrap().unwrap().path();
    let named = |ending: &str| notice.with_extension(ending);
    fs::create_dir(named("folder")).unwrap();
    std::os::unix::fs::symlink("/dev/zero", named("link")).unwrap();
    stdout_of(Command::new("mkfifo").arg(named("pipe")));

    // It keeps its format mark and its lock, so readers take it for a living process's.
    signal(&neighbour, "STOP");
    let mut bytes = fs::read(&notice).unwrap();
    bytes[8..].fill(0xff);
    fs::write(&notice, bytes).unwrap();
    let tenant = spinning(&machine, "--cores 30 --priority low", "spin-kernel 1000 5");
    assert_shares(&machine, &[("beside nonsense", vec![tenant.pid()], 30.0)]);

    fs::write(&notice, "").unwrap();
    signal(&neighbour, "CONT");
    // Its own thread finds the notice cut short before a launch does.
    sleep(Duration::from_millis(300));
    neighbour.ok("timed 1000 10");
    let before = machine.process(&tenant).busy_ns;
    sleep(Duration::from_secs(1));
    assert!(machine.process(&tenant).busy_ns > before + 100_000_000);
}

#[test]
fn a_board_that_is_named_is_made_and_passed_on_as_an_absolute_path() {
    let machine = TestMachine::new("");
    let mut run = machine.aliquot("run --cores 30 --");
    let tenant = Tenant::of(run.current_dir(machine.scratch()).env("ALIQUOT_BOARD", "new/board"));
    let _probe = tenant.cuda();
    assert_eq!(fs::read_dir(machine.scratch().join("new/board")).unwrap().count(), 1);
}

#[test]
fn burst_and_priority_are_refused_where_they_cannot_work() {
    let machine = TestMachine::new("");
    for (words, cause) in [
        ("run --burst -- true", "--cores"),
        ("run --cores 30 --burst true -- echo", "--burst=true"),
        ("run --priority urgent -- true", "\"high\""),
        ("docker --cores 30 --burst -- run image", "need `aliquot run`"),
        ("docker --priority LOW -- run image", "need `aliquot run`"),
    ] {
        let (_, complaint) = failure_of(&mut machine.aliquot(words));
        assert!(complaint.contains(cause), "{words}: {complaint}");
    }
}
