//! Tests of the ledger and its members.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use proptest::collection::vec;
use proptest::prelude::*;

use super::handle::LARGEST_CONTEXT;
use super::locking::{HeldLock, Lock};
use super::*;
use crate::model::Bytes;

const CAP: Bytes = Bytes(1000);

fn new_ledger() -> (tempfile::TempDir, Ledger, CardId) {
    let dir = tempfile::tempdir().unwrap();
    let ledger = Ledger::open(&dir.path().join("ledger")).unwrap();
    let card = ledger.card(7).unwrap();
    (dir, ledger, card)
}

#[test]
fn members_share_one_budget_on_each_card() {
    let (_dir, ledger, card) = new_ledger();
    let (first, second) = (Member::join(&ledger, 1).unwrap(), Member::join(&ledger, 2).unwrap());

    assert!(first.try_hold(card, Bytes(0), Bytes(600), CAP));
    assert!(!second.try_hold(card, Bytes(0), Bytes(401), CAP));
    assert!(!second.try_hold(card, Bytes(0), Bytes(u64::MAX), CAP));
    assert!(second.try_hold(card, Bytes(0), Bytes(400), CAP));
    assert!(second.try_hold(ledger.card(8).unwrap(), Bytes(0), CAP, CAP));
    assert_eq!(ledger.card(7).unwrap(), card);
}

#[test]
fn only_dead_processes_are_reaped() {
    let (_dir, ledger, card) = new_ledger();
    let (living, dying) = (Member::join(&ledger, 1).unwrap(), Member::join(&ledger, 2).unwrap());
    living.hold(card, Bytes(10));
    dying.hold(card, Bytes(20));

    drop(dying);
    ledger.reap();

    assert_eq!(ledger.holders(card), [Holder { pid: 1, driver_pid: None, held: Bytes(10) }]);
}

/// Leaves a dead member that holds 20 bytes and has the driver PID 9. Returns the lock that its forked child would hold.
fn leave_to_a_child(ledger: &Ledger, card: CardId) -> Option<HeldLock> {
    let dying = Member::join(ledger, 1).unwrap();
    dying.hold(card, Bytes(20));
    dying.set_driver_pid(9);
    locking::hold(ledger.reopen().unwrap(), Lock::Shared, layout::FIRST_FAMILY_BYTE).unwrap()
}

#[test]
fn what_a_child_may_keep_counts_until_the_driver_lists_less_or_the_child_ends() {
    let (_dir, ledger, card) = new_ledger();
    let ledger = ledger.tracking_forks();
    let child = leave_to_a_child(&ledger, card);

    let _newcomer = Member::join(&ledger, 2).unwrap();
    ledger.reap();
    assert_eq!(ledger.held(card), Bytes(20));
    for (listed, held) in [(30, 20), (15, 15)] {
        ledger.reap_and_recount(card, |pid| Bytes(if pid == 9 { listed } else { 0 }));
        assert_eq!(ledger.held(card), Bytes(held));
    }

    drop(child);
    ledger.reap_and_recount(card, |_| Bytes(15));
    assert_eq!(ledger.held(card), Bytes(0));
}

#[test]
fn a_ledger_that_does_not_track_forks_reaps_every_dead_process() {
    let (_dir, ledger, card) = new_ledger();
    let _child = leave_to_a_child(&ledger, card);
    ledger.reap();
    assert_eq!(ledger.held(card), Bytes(0));
}

#[test]
fn a_program_that_replaces_a_dead_one_with_exec_is_not_charged_twice() {
    for (driver_pid, successor_holds, kept) in [(9, 5, 0), (9, 0, 20), (8, 5, 20)] {
        let (_dir, ledger, card) = new_ledger();
        let ledger = ledger.tracking_forks();
        let _child = leave_to_a_child(&ledger, card);
        let successor = Member::join(&ledger, 1).unwrap();
        successor.set_driver_pid(driver_pid);
        successor.hold(card, Bytes(successor_holds));

        ledger.reap_and_recount(card, |_| Bytes(25));

        assert_eq!(successor.held_by_others(card), Bytes(kept), "{driver_pid} holds {successor_holds}");
        assert_eq!(successor.driver_pid(), Some(driver_pid));
    }
}

#[test]
fn a_claim_is_checked_against_the_whole_tenant() {
    let (_dir, ledger, card) = new_ledger();
    let (first, second) = (Member::join(&ledger, 1).unwrap(), Member::join(&ledger, 2).unwrap());
    first.hold(card, Bytes(600));

    assert_eq!(second.claim_within(card, Bytes(400), || CAP), Some(CAP));
    assert!(!second.claim(card, Bytes(401), CAP));
    assert_eq!((second.held_by_others(card), second.driver_pid()), (Bytes(600), None));
}

#[test]
fn a_member_that_has_been_erased_gets_no_more_memory() {
    let first_pid = std::mem::offset_of!(layout::Layout, slots) as u64;
    for erased in [0, std::mem::offset_of!(layout::Layout, slots_used) as u64, first_pid] {
        let (_dir, ledger, card) = new_ledger();
        let member = Member::join(&ledger, 1).unwrap();
        file::open(&ledger.path).unwrap().write_all_at(&[0; 8], erased).unwrap();

        assert!(matches!(member.verify(), Err(Error::Damaged(_))), "{erased}");
        assert!(!member.claim(card, Bytes(1), CAP) && !member.try_hold(card, Bytes(0), Bytes(1), CAP));
    }
}

#[test]
fn a_killed_process_takes_its_debt_with_it_on_the_cards_that_it_used() {
    const NOW: u64 = 100 * crate::time::SECOND;
    for was_killed in [false, true] {
        let (_dir, ledger, card) = new_ledger();
        let buckets =
            [card, ledger.card(8).unwrap()].map(|card| ledger.token_bucket(card, "50".parse().unwrap()));
        let member = Member::join(&ledger, 1).unwrap();
        member.hold(card, Bytes(1));
        member.set_may_owe_time(was_killed);
        buckets.iter().for_each(|bucket| bucket.charge(NOW, 1 << 30, 0));

        drop(member);
        ledger.reap();

        assert_eq!(buckets.map(|bucket| bucket.wait(NOW) > 0), [!was_killed, true]);
    }
}

#[test]
fn each_cores_share_has_a_bucket_of_its_own() {
    const NOW: u64 = 100 * crate::time::SECOND;
    let (_dir, ledger, card) = new_ledger();
    let bucket = |cores: &str| ledger.token_bucket(card, cores.parse().unwrap());
    bucket("50").charge(NOW, 1 << 30, 0);
    assert!(bucket("50").wait(NOW) > 0 && bucket("50.5").wait(NOW) == 0);
}

#[test]
fn the_smallest_plausible_context_is_remembered() {
    let (_dir, ledger, card) = new_ledger();
    let sizes = [5000, 400, 300, 500].map(|mib| {
        ledger.note_context(card, Bytes::from_mib(mib));
        ledger.smallest_context(card)
    });
    assert_eq!(sizes, [0, 400, 300, 300].map(Bytes::from_mib));
}

#[test]
fn cards_that_differ_in_either_half_of_their_uuid_have_entries_of_their_own() {
    let (_dir, ledger, _) = new_ledger();
    let uuids =
        (1..MAX_CARDS as u128).map(|index| if index % 2 == 0 { index << 64 | 7 } else { 1 << 64 | index });
    let indices = Vec::from_iter(uuids.map(|uuid| ledger.card(uuid).unwrap().index()));
    assert_eq!(indices, Vec::from_iter(1..MAX_CARDS));
    assert!(matches!(ledger.card(999), Err(Error::TooManyCards)));
}

#[test]
fn a_card_whose_key_is_damaged_gets_no_second_entry() {
    let (_dir, ledger, _) = new_ledger();
    let card = ledger.card(1 << 64 | 1).unwrap();
    ledger.map.cards[card.index()].key.fetch_xor(1, SeqCst);
    assert!(matches!(ledger.card(1 << 64 | 1), Err(Error::Damaged(_))));
}

#[test]
fn racing_members_never_overshoot() {
    let (_dir, ledger, card) = new_ledger();
    let (granted, most) = (AtomicU64::new(0), AtomicU64::new(0));
    std::thread::scope(|scope| {
        for pid in 1..=4 {
            let member = Member::join(&ledger, pid).unwrap();
            let (granted, most) = (&granted, &most);
            scope.spawn(move || {
                for _ in 0..300_000 {
                    if member.try_hold(card, Bytes(0), Bytes(600), CAP) {
                        most.fetch_max(granted.fetch_add(600, SeqCst) + 600, SeqCst);
                        granted.fetch_sub(600, SeqCst);
                        member.hold(card, Bytes(0));
                    }
                }
            });
        }
    });
    assert_eq!(most.load(SeqCst), 600);
}

#[test]
fn every_user_can_write_the_ledger() {
    let (_dir, ledger, _) = new_ledger();
    assert_eq!(fs::metadata(&ledger.path).unwrap().permissions().mode() & 0o777, 0o666);
}

#[test]
fn a_ledger_is_removed_only_when_unused() {
    let (_dir, ledger, _) = new_ledger();
    let path = ledger.path.clone();

    Ledger::remove_if_unused(&path).unwrap();
    assert!(path.exists() && Ledger::is_in_use(&path));

    drop(ledger);
    assert!(!Ledger::is_in_use(&path));
    Ledger::remove_if_unused(&path).unwrap();
    assert!(!path.exists());
}

#[test]
fn another_file_is_not_taken_for_a_ledger() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("ledger");
    for (content, cause) in [(vec![0; 100], "it has 100 bytes"), (vec![0; layout::SIZE as usize], "damaged")]
    {
        fs::write(&path, content).unwrap();
        let message = Ledger::open(&path).err().unwrap().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_ledger_opens_while_another_run_is_clearing_ledgers_away() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("ledger");
    let failures = std::thread::scope(|scope| {
        let opener = scope.spawn(|| (0..100).filter_map(|_| Ledger::open(&path).err()).collect::<Vec<_>>());
        while !opener.is_finished() {
            let _ = Ledger::remove_if_unused(&path);
        }
        opener.join().unwrap()
    });
    assert!(failures.is_empty(), "{failures:?}");
}

/// Picks a word to damage, mostly in the first card's entry and the first slots, where damage matters.
fn word_to_damage() -> impl Strategy<Value = u64> {
    let slots = std::mem::offset_of!(layout::Layout, slots) as u64 / 8;
    prop_oneof![0..48_u64, slots..slots + 100, 0..layout::SIZE / 8]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_damage_is_reported_or_leaves_the_whole_cap_and_no_more(
        words in vec((word_to_damage(), prop_oneof![any::<u64>(), 0..2000_u64, Just(u64::MAX)]), 1..12),
    ) {
        let (_dir, ledger, _) = new_ledger();
        let file = file::open(&ledger.path).unwrap();
        words.iter().for_each(|(index, word)| file.write_all_at(&word.to_le_bytes(), index * 8).unwrap());

        let usable = Ledger::open(&ledger.path).and_then(|ledger| Ok((ledger.card(7)?, ledger)));
        let Ok((card, ledger)) = usable.inspect_err(|error| assert!(matches!(error, Error::Damaged(_)))) else {
            return Ok(());
        };
        let member = Member::join(&ledger, 1).unwrap();
        ledger.reap();
        assert!(member.verify().is_ok() && ledger.holders(card).is_empty());
        assert!(member.try_hold(card, Bytes(0), CAP, CAP) && !member.try_hold(card, CAP, Bytes(1), CAP));
        assert!(ledger.smallest_context(card) <= LARGEST_CONTEXT);
        let token_bucket = ledger.token_bucket(card, "50".parse().unwrap());
        assert!(token_bucket.wait(1 << 40) <= 10_000 * 100 * crate::time::SECOND);
    }
}
