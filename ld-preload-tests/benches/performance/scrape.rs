//! What it costs a node's agent to read its tenants' ledgers and counters.

use std::time::Instant;

use aliquot_share::counters::Counters;
use aliquot_share::ledger::{Ledger, Member};
use aliquot_share::{Bytes, usage};

const TENANTS: usize = 400;
const ROUNDS: usize = 101;

pub fn print() {
    let dirs = Vec::from_iter((0..TENANTS).map(|_| tempfile::tempdir_in("/dev/shm").unwrap()));
    let paths = Vec::from_iter(dirs.iter().map(|dir| dir.path().join("ledger")));
    let files =
        Vec::from_iter(paths.iter().map(|path| (Ledger::open(path).unwrap(), Counters::open(path).unwrap())));
    let members = Vec::from_iter(files.iter().map(|(ledger, _)| Member::join(ledger, 1).unwrap()));
    for (member, (ledger, _)) in members.iter().zip(&files) {
        member.hold(ledger.card(1).unwrap(), Bytes(1));
    }

    let round = |_| {
        let began = Instant::now();
        let held: u64 = paths.iter().map(|path| usage::read(path).unwrap().cards[0].held.0).sum();
        assert_eq!(held, TENANTS as u64);
        began.elapsed()
    };
    let mut times = Vec::from_iter((0..ROUNDS).map(round));
    times.sort();
    let median = times[ROUNDS / 2];
    println!(
        "\nReading {TENANTS} tenants of one process takes {median:.1?}, or {:.1?} each.",
        median / TENANTS as u32
    );
}
