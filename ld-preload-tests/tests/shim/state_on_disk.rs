//! A run's limit depends on no other run and on no cleaner of old files, and ended runs leave nothing that piles up.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use ld_preload_tests::*;

fn find(dirs: &[PathBuf], words: &str) -> String {
    stdout_of(Command::new("find").args(dirs).args(words.split(' ')))
}

fn home(machine: &TestMachine) -> PathBuf {
    machine.scratch().join("home")
}

fn make_everything_a_month_old(machine: &TestMachine) {
    find(&[home(machine), machine.board()], "-exec touch -h -d -31days {} +");
}

#[test]
fn a_cleaner_that_heeds_the_sticky_bit_takes_nothing_that_a_run_needs() {
    let machine = TestMachine::new("");
    let (idle, active) = (machine.tenant("--memory 1Gi"), machine.tenant("--memory 1Gi"));
    // As systemd-tmpfiles does, this removes the other files, and then the folders that are empty.
    let clean = || find(&[home(&machine)], "-depth ( -type f ! -perm -1000 -o -type d -empty ) -delete");
    clean();
    assert_eq!(idle.cuda().ok("info")[0], 1024 * MIB);

    let mut first = active.cuda();
    first.allocate("linear", 200 * MIB).unwrap();
    clean();
    assert_eq!(active.charged_bytes(0), 500 * MIB);
}

#[test]
fn a_child_that_outlives_its_run_keeps_its_share_whatever_later_runs_do() {
    let machine = TestMachine::new("");
    let mut child = machine.tenant("--name job --memory 1Gi").probe(Route::DLSYM);
    child.ok("pid");

    make_everything_a_month_old(&machine);
    machine.tenant("--name job --memory 8Gi");

    assert_eq!(child.with_context().ok("info")[0], 1024 * MIB);
}

#[test]
fn what_ended_runs_leave_does_not_grow_with_their_number() {
    let machine = TestMachine::new("");
    let run = |number: u32| machine.tenant(&format!("--name job-{number} --memory {}Mi", 1000 + number));
    // The last run's record is not counted, because root's commands in other tests may remove it at any time.
    let count = || find(&[home(&machine), machine.board()], "! -path */runs/*.json").lines().count();
    run(0);
    let after_one = count();

    (1..70).for_each(|number| _ = run(number));
    let after_many = count();
    (70..80).for_each(|number| _ = run(number));
    assert_eq!(count(), after_many);
    assert!(fs::read_dir(home(&machine).join("runs")).unwrap().count() <= 1);

    for dir in [home(&machine).join("ledgers"), home(&machine).join("runs"), machine.board()] {
        fs::write(dir.join(".tmpDraft"), "").unwrap();
    }
    make_everything_a_month_old(&machine);
    run(80);
    assert_eq!(count(), after_one, "{}", find(&[home(&machine), machine.board()], "-print"));
}

#[test]
fn a_set_that_never_finishes_holds_up_only_its_own_tenant_and_that_with_a_reason() {
    let machine = TestMachine::new("");
    let mut runs = ["one", "two"].map(|name| machine.run(&format!("--name {name} --memory 2Gi")));
    runs.iter_mut().for_each(|run| _ = run.ok("pid"));
    let variables = fs::read_to_string(format!("/proc/{}/environ", runs[0].pid())).unwrap();
    let policy = variables.split('\0').find_map(|entry| entry.strip_prefix("ALIQUOT_POLICY=")).unwrap();
    let id = Path::new(policy).parent().unwrap().file_name().unwrap();
    let stopped_set = File::open(home(&machine).join("runs").join(id).with_extension("json")).unwrap();
    stopped_set.lock().unwrap();
    let before = fs::metadata(policy).unwrap().ino();

    stdout_of(&mut machine.aliquot("set two --memory 1Gi"));
    stdout_of(&mut machine.aliquot("run --name three --memory 1Gi -- true"));
    assert_refused(&mut machine.aliquot("set one --memory 1Gi"), "has not finished");
    assert_eq!(fs::metadata(policy).unwrap().ino(), before);
}
