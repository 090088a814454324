//! Tests that `aliquot load` puts the recorded work on a card, by comparing its figures with the simulated card's
//! own.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Instant;

use ld_preload_tests::*;
use serde_json::Value;

const HEADER: &str = "call,host_us,kernel,blocks,threads,card_us\n";

/// Writes a trace with these rows, and returns a command that replays it.
fn load_file(machine: &TestMachine, rows: &str, flags: &str) -> Command {
    fs::write(machine.scratch().join("trace.csv"), format!("{HEADER}{rows}")).unwrap();
    let mut command = machine.aliquot(&format!("load trace.csv {flags}"));
    command.current_dir(machine.scratch());
    command
}

/// Runs a load. Returns a function that looks up a figure of its total by name, and the fraction of its time in
/// which the host did not stall it. Stalls can only slow a load, so only the bounds on slowness allow for them.
fn total(command: &mut Command) -> (impl Fn(&str) -> f64 + use<>, f64) {
    let started = Instant::now();
    let (output, stalls) = stdout_and_stalls_of(command.arg("--json"));
    let unstalled = (1.0 - stalls.div_duration_f64(started.elapsed())).max(0.0);
    let last: Value = serde_json::from_str(output.lines().last().unwrap()).unwrap();
    assert_eq!(last["total"], true, "{output}");
    (move |name| last[name].as_f64().unwrap_or_else(|| panic!("{name}: {last}")), unstalled)
}

/// Returns the most that stalls can have added to the median step, which is twice what they add to the mean.
fn stall_in_median_ms(figure: impl Fn(&str) -> f64, unstalled: f64) -> f64 {
    2.0 * 1000.0 * (1.0 - unstalled) / figure("steps_per_second")
}

#[test]
fn each_model_keeps_the_card_as_busy_as_its_trace_says() {
    let _lock = lock_timed_tests();
    for (name, recorded) in [
        ("gpt_train", 45.0),
        ("bert_varied", 62.0),
        ("llm_eager", 5.4),
        ("llm_graph", 97.0),
        ("matmul", 97.0),
    ] {
        let machine = TestMachine::new("");
        let (figure, unstalled) = total(&mut machine.aliquot(&format!("load {name} --seconds 1")));
        let busy = 100.0 * machine.card(0).busy_ns as f64 / 1e9 / figure("seconds");
        // The card's figure also includes the calibration, which adds about one percentage point.
        assert!((0.7 * recorded * unstalled..recorded + 4.0).contains(&busy), "{name}: {busy}, {unstalled}");
        assert!((0.0..6.0).contains(&(busy - figure("card_percent"))), "{name}: {busy}");
    }
}

#[test]
fn a_read_blocks_until_the_card_is_done_and_the_next_call_is_timed_from_then() {
    let machine = TestMachine::new("");
    let rows = "kernel,0,3,5000,256,60000\nread,0,,,,1\nfill,40000,,,,1\ncopy,0,,,,1\ngraph,0,,,,20000\n";
    let (figure, unstalled) = total(&mut load_file(&machine, rows, "--seconds 1"));
    let median = figure("p50_ms");
    assert!((115.0..150.0 + stall_in_median_ms(&figure, unstalled)).contains(&median), "{median}");
    let work = figure("card_percent") / 100.0 * figure("seconds");
    assert!((work - 0.08 * figure("steps")).abs() < 1e-6, "{work}");
    assert!((machine.card(0).busy_ns as f64 / 1e9 - work).abs() < 0.02, "{work}");
}

#[test]
fn a_server_runs_a_step_for_each_request_and_an_overloaded_one_shows_its_queue() {
    let _lock = lock_timed_tests();
    let machine = TestMachine::new("");
    let (light, unstalled) = total(&mut machine.aliquot("load llm_graph --rate 100 --seed 1 --seconds 2"));
    let (rate, median) = (light("steps_per_second"), light("p50_ms"));
    assert!((80.0 * unstalled..120.0).contains(&rate), "{rate}");
    assert!((1.2..2.0 + stall_in_median_ms(&light, unstalled)).contains(&median), "{median}");
    assert!(light("p99_ms") >= median);

    let (heavy, _) = total(&mut machine.aliquot("load llm_graph --rate 2000 --seconds 0.5"));
    assert!(heavy("steps_per_second") < 830.0 && heavy("p99_with_queue_ms") > 200.0);
}

#[test]
fn a_load_under_a_share_does_that_share_of_the_work() {
    let _lock = lock_timed_tests();
    let machine = TestMachine::new("");
    let mut command = machine.aliquot("run --cores 30 --");
    command.arg(release_binary("aliquot")).args("load matmul --warm-up 1 --seconds 2".split(' '));
    let (figure, unstalled) = total(&mut command);
    let received = figure("card_percent");
    assert!((25.0 * unstalled..35.0).contains(&received), "{received}, {unstalled}");
}

#[test]
fn with_simulate_a_load_finds_the_driver_and_reports_until_its_output_is_closed() {
    let machine = TestMachine::new("");
    let mut command = machine.aliquot("load --simulate matmul");
    let mut load = command.env_remove("LD_LIBRARY_PATH").stdout(Stdio::piped()).spawn().unwrap();
    let lines =
        Vec::from_iter(BufReader::new(load.stdout.take().unwrap()).lines().take(2).map(Result::unwrap));
    load.wait().unwrap();
    assert!(lines.len() == 2 && lines.iter().all(|line| line.contains(" steps/s, ")), "{lines:?}");
}

#[test]
fn simulate_takes_its_folder_with_or_without_an_equals_sign() {
    let default = TestMachine::new("");
    for words in ["--simulate=DIR matmul", "--simulate DIR matmul", "matmul --simulate DIR"] {
        let named = TestMachine::new("");
        let words = words.replace("DIR", named.machine_dir().to_str().unwrap());
        stdout_of(&mut default.aliquot(&format!("load {words} --seconds 0.05")));
        assert!(named.card(0).busy_ns > 0 && default.card(0).busy_ns == 0, "{words}");
    }
    let without_trace = format!("load --simulate {}", default.machine_dir().display());
    assert_refused(&mut default.aliquot(&without_trace), "name the trace to replay");
}

#[test]
fn a_bad_trace_or_flag_is_refused_with_the_cause() {
    let machine = TestMachine::new("");
    for (words, cause) in [
        ("load resnet", "\"resnet\" is neither a file nor one of gpt_train, "),
        ("load", "<NAME|FILE>"),
        ("load --simulate", "name the trace to replay"),
        ("load /", "cannot read /"),
        ("load /dev/zero", "larger than 64 MiB"),
        ("load matmul --rate 0", "requests in a second"),
        ("load matmul --seconds -1", "a number of seconds"),
        ("load matmul --seconds 0", "more than 0"),
    ] {
        assert_refused(&mut machine.aliquot(words), cause);
    }
    assert_refused(
        &mut load_file(&machine, "fill,soon,,,,1", ""),
        "trace.csv is not a trace: line 2: host_us",
    );
    let many: String = (0..4097).map(|number| format!("kernel,1,{number},1,1,1\n")).collect();
    assert_refused(&mut load_file(&machine, &many, ""), "4097 different kernels");
    assert_refused(machine.aliquot("load matmul").env("SIMULATED_GPU_DIR", "/nowhere"), "cannot start CUDA");
}
