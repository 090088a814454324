//! Several tenants on one card, under the real shim: their shares, burst, priority and the board.

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use ld_preload_tests::*;

/// Starts a probe in a new tenant, and gives it a command.
fn start(machine: &TestMachine, flags: &str, work: &str) -> Probe {
    let mut probe = machine.tenant(flags).cuda();
    probe.ok(work);
    probe
}

#[test]
fn competing_tenants_get_their_shares_with_no_samples() {
    let machine = TestMachine::new("--no-process-samples");
    let small = start(&machine, "--cores 30", "spin-kernel 20000 1");
    let large = start(&machine, "--cores 70", "spin-kernel 400 0");
    assert_shares(&machine, &[("small", vec![small.pid()], 30.0), ("large", vec![large.pid()], 70.0)]);
}

/// Replays the recorded calls of two real models side by side. `boards` names the board of each.
fn assert_recorded_models_get_their_shares(boards: [&str; 2]) {
    let machine = TestMachine::new("");
    let replay = |model: &str, cores: u32, board: &str| {
        let mut run = machine.aliquot(&format!("run --cores {cores} --"));
        run.env("ALIQUOT_BOARD", machine.scratch().join(board));
        Process::start(run.arg(release_binary("aliquot")).args(["load", model]))
    };
    let (mut trainer, mut matmul) = (replay("gpt_train", 15, boards[0]), replay("matmul", 60, boards[1]));
    // The first report shows that a replay is under way.
    trainer.read_line();
    matmul.read_line();
    assert_shares(
        &machine,
        &[("gpt_train", vec![trainer.pid()], 15.0), ("matmul", vec![matmul.pid()], 60.0)],
    );
}

#[test]
fn a_trainer_and_a_matrix_product_get_their_shares_on_one_board() {
    assert_recorded_models_get_their_shares(["board", "board"]);
}

#[test]
fn a_trainer_and_a_matrix_product_get_their_shares_with_no_common_board() {
    assert_recorded_models_get_their_shares(["board", "other-board"]);
}

#[test]
fn one_process_polls_nvml_and_asks_for_samples_only_beside_an_unmanaged_process() {
    let machine = TestMachine::new("");
    // Counts the calls for samples and for process lists that NVML gets in a second.
    let call_rates = || {
        let before = machine.card(0);
        sleep(Duration::from_secs(2));
        let after = machine.card(0);
        let seconds = (after.taken_ns - before.taken_ns) as f64 / 1e9;
        [after.sample_calls - before.sample_calls, after.process_list_calls - before.process_list_calls]
            .map(|calls| calls as f64 / seconds)
    };
    // All six have an activity record before any launches, so none can be taken for an unmanaged process.
    let mut probes = [(); 6].map(|()| start(&machine, "--cores 10", "kernel"));
    for probe in &mut probes {
        probe.ok("spin-kernel 5000 0");
    }
    eventually("all have run", || probes.iter().all(|probe| machine.process(probe).busy_ns > 50_000_000));

    // One process reads two lists five times a second. If each of the six did so, there would be 60 calls.
    let lists_before = machine.card(0).process_list_calls;
    let [samples, lists] = call_rates();
    assert!(samples == 0.0 && lists <= 15.0, "{samples} calls for samples and {lists} for lists in a second");
    eventually("NVML's list is read", || machine.card(0).process_list_calls > lists_before);

    let samples_before = machine.card(0).sample_calls;
    let _unmanaged = start(&machine, "", "spin-kernel 5000 0");
    eventually("NVML's samples are read", || machine.card(0).sample_calls > samples_before);
    let [samples, _] = call_rates();
    assert!(samples <= 7.5, "{samples} calls for samples in a second");
}

#[test]
fn a_burst_takes_an_idle_card_and_gives_it_back() {
    let machine = TestMachine::new("");
    let mut owner = machine.tenant("--cores 70").cuda();
    let borrower = start(&machine, "--cores 30 --burst", "spin-kernel 1000 0");
    CardTime::measure(&machine).assert_share("the borrower alone", &[borrower.pid()], 98.0);

    owner.ok("spin-kernel 1000 0");

    let card_time = CardTime::measure(&machine);
    card_time.assert_share("the owner", &[owner.pid()], 70.0);
    card_time.assert_at_least("the borrower", &[borrower.pid()], 30.0 - SHARE_MARGIN);
    card_time.assert_at_most_plus_idle_time("the borrower", &[borrower.pid()], 30.0 + SHARE_MARGIN);
}

#[test]
fn low_priority_yields_without_starving_and_resumes_when_high_priority_is_stopped() {
    const TRAINING: &str = "spin-kernel 900 50";
    let machine = TestMachine::new("--cards 16Gi,16Gi");
    let server = start(&machine, "--priority high", "spin-kernel 1000 0");
    let trainer = start(&machine, "--priority low", TRAINING);

    // The trainer runs for 10 ms after each 200 ms of yielding, and shares the card with the server meanwhile.
    let card_time = CardTime::measure(&machine);
    card_time.assert_at_least("the trainer", &[trainer.pid()], 2.0);
    card_time.assert_at_most_plus_idle_time("the trainer", &[trainer.pid()], 5.0 + SHARE_MARGIN);
    card_time.assert_at_least("the server", &[server.pid()], 85.0);

    machine.stop(&server);
    let mut lone_trainer = machine.tenant("--priority low").with("CUDA_VISIBLE_DEVICES", "1").cuda();
    lone_trainer.ok(TRAINING);

    let mut server_busy_ns = 0;
    eventually("the server's queued kernels have run", || {
        let now = machine.process(&server).busy_ns;
        std::mem::replace(&mut server_busy_ns, now) == now
    });
    let card_time = CardTime::measure(&machine);
    let alone = card_time.percent(&[lone_trainer.pid()]);
    card_time.assert_at_least("the lone trainer", &[lone_trainer.pid()], 98.0 - SHARE_MARGIN);
    card_time.assert_at_least("the trainer beside a stopped server", &[trainer.pid()], alone - SHARE_MARGIN);
}

#[test]
fn nothing_on_the_board_crashes_or_blocks_a_tenant() {
    let machine = TestMachine::new("");
    let mut neighbour = start(&machine, "--cores 50 --priority high", "timed 1000 1");
    let record = fs::read_dir(machine.board()).unwrap().next().unwrap().unwrap().path();
    fs::create_dir(record.with_extension("folder")).unwrap();
    std::os::unix::fs::symlink("/dev/zero", record.with_extension("link")).unwrap();
    stdout_of(Command::new("mkfifo").arg(record.with_extension("pipe")));

    // The corrupted record keeps its format mark and its lock, so readers believe that its process is alive.
    machine.stop(&neighbour);
    let mut bytes = fs::read(&record).unwrap();
    bytes[8..].fill(0xff);
    fs::write(&record, bytes).unwrap();
    let tenant = start(&machine, "--cores 30 --priority low", "spin-kernel 1000 5");
    assert_shares(&machine, &[("the tenant beside a corrupted record", vec![tenant.pid()], 30.0)]);

    fs::write(&record, "").unwrap();
    neighbour.signal("CONT");
    // Give the limiter's thread the chance to find the truncated record before a launch does.
    sleep(Duration::from_millis(300));
    neighbour.ok("timed 1000 10");
    let card_time = CardTime::during(&machine, || sleep(Duration::from_secs(1)));
    card_time.assert_at_least("the tenant beside a truncated record", &[tenant.pid()], 10.0);
}

#[test]
fn a_board_given_by_a_relative_path_is_created_and_found_from_other_folders() {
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
    ] {
        let (_, message) = failure_of(&mut machine.aliquot(words));
        assert!(message.contains(cause), "{words}: {message}");
    }
}
