//! Tests what a process reads from the files of others: activity records, and counters of the wrong kind.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::board::OwnRecord;
use super::counters::{self, Counters};
use crate::limiter::{BoardFile, Identity};
use crate::model::Priority;

fn signed(dir: &Path, now: u64) -> OwnRecord {
    let own = OwnRecord::new(dir, 7).unwrap();
    own.record().sign(now, Identity { pid_namespace: 1, driver_pid: 2 }, Priority::Normal, false);
    own
}

fn only_file(dir: &Path) -> PathBuf {
    fs::read_dir(dir).unwrap().next().unwrap().unwrap().path()
}

#[test]
fn a_neighbours_record_is_read_anew_each_time_until_it_is_removed() {
    let dir = tempfile::tempdir().unwrap();
    let other = signed(dir.path(), 10);
    let file = fs::File::options().write(true).open(only_file(dir.path())).unwrap();
    let neighbour = signed(dir.path(), 10).neighbours(10).remove(0);
    assert!(neighbour.history(10, 0).is_empty());

    other.record().sign(20, Identity { pid_namespace: 1, driver_pid: 3 }, Priority::Normal, false);
    // The last word of the heading counts the entries, and the first entry follows it.
    file.write_all_at([1_u64, 15, 4].map(u64::to_le_bytes).as_flattened(), 7 * 8).unwrap();

    assert_eq!(neighbour.current_heading(20).unwrap().as_of, 20);
    assert_eq!(neighbour.peer(20).unwrap().heading.identity.driver_pid, 3);
    assert_eq!([15, 16].map(|since| neighbour.history(20, since).is_empty()), [false, true]);
    other.remove();
    assert!(neighbour.peer(20).is_none());
}

#[test]
fn a_link_or_a_pipe_in_a_records_place_is_neither_followed_nor_waited_for() {
    let [dir, elsewhere] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (own, _target) = (signed(dir.path(), 1), signed(elsewhere.path(), 1));
    let record = |name| dir.path().join(format!("{:032x}.{name}", 7));
    std::os::unix::fs::symlink(only_file(elsewhere.path()), record("link")).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(record("pipe")).status().unwrap().success());

    assert!(own.neighbours(1).is_empty());
}

#[test]
fn each_mapped_file_reports_all_of_its_addresses() {
    let dir = tempfile::tempdir().unwrap();
    let (own, counters) = (signed(dir.path(), 1), Counters::open(&dir.path().join("ledger")).unwrap());
    let start = std::ptr::from_ref(own.file()).addr();
    assert_eq!(own.addresses(), start..start + size_of::<BoardFile>());
    let card = std::ptr::from_ref(counters.card(crate::Uuid(1)).unwrap()).addr();
    assert!(counters.addresses().contains(&card) && counters.addresses().len() == counters::SIZE);
}

#[test]
fn counters_of_another_size_or_format_are_refused() {
    let dir = tempfile::tempdir().unwrap();
    let ledger = dir.path().join("ledger");
    let too_long = [&counters::FORMAT.to_le_bytes()[..], &[0; counters::SIZE]].concat();
    for contents in [too_long, vec![0; counters::SIZE]] {
        fs::write(counters::path_beside(&ledger), contents).unwrap();
        assert!(Counters::open(&ledger).is_err());
    }
}
