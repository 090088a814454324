//! Whatever is written over a ledger and the files beside it, a reader from outside gets an error or figures that agree,
//! and a new process gets an error or exactly its cap.

#![no_main]

use std::fs::File;
use std::os::unix::fs::FileExt;

use aliquot_share::counters::{self, Counters};
use aliquot_share::ledger::missed::{self, MissedTime};
use aliquot_share::ledger::{Ledger, Member};
use aliquot_share::time::SECOND;
use aliquot_share::{Bytes, Uuid, usage};

const CARD: Uuid = Uuid(1 << 64 | 7);
const CAP: Bytes = Bytes(1000);
const NOW: u64 = 1000 * SECOND;

// Each change names a file, a word of it, and that word's new value.
libfuzzer_sys::fuzz_target!(|changes: Vec<(u8, u16, u64)>| {
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let path = dir.path().join("ledger");
    let ledger = Ledger::open(&path).unwrap();
    let earlier = Member::join(&ledger, 1).unwrap();
    earlier.hold(ledger.card(CARD.0).unwrap(), Bytes(10));
    Counters::open(&path).unwrap().card(CARD);
    MissedTime::open(&ledger, CARD).unwrap();

    let paths = [path.clone(), counters::path_beside(&path), missed::path_beside(&path)];
    let files = paths.map(|path| File::options().write(true).open(path).unwrap());
    for (file, word, value) in changes {
        let file = &files[usize::from(file) % files.len()];
        // The cards' entries and the first slots are within this many words.
        let words = (file.metadata().unwrap().len() / 8).min(1300);
        file.write_all_at(&value.to_le_bytes(), u64::from(word) % words * 8).unwrap();
    }

    for card in usage::read(&path).unwrap_or_default().cards {
        assert!(card.held <= card.peak && card.holders.iter().all(|holder| holder.held <= card.held));
    }
    if let Some(counters) = Counters::open(&path).iter().find_map(|counters| counters.card(CARD)) {
        counters.add_wait(NOW, NOW + 1);
    }
    let _ = MissedTime::open(&ledger, CARD).map(|missed| missed.add(1));

    drop(earlier);
    let Ok(ledger) = Ledger::open(&path).map(Ledger::tracking_forks) else { return };
    let Ok(card) = ledger.card(CARD.0) else { return };
    let member = Member::join(&ledger, 2).unwrap();
    ledger.reap();
    assert!(member.try_hold(card, Bytes(0), CAP, CAP) && !member.try_hold(card, CAP, Bytes(1), CAP));
    let bucket = ledger.token_bucket(card, "50".parse().unwrap());
    bucket.charge(NOW, 1000, 0);
    assert!(bucket.wait(NOW) <= 200 * SECOND);
});
