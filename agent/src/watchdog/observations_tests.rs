use aliquot_share::Share;
use aliquot_share::ledger::Holder;
use aliquot_share::usage::CardUsage;

use super::*;
use crate::driver::Process;

/// A tenant with 1 GiB and 30 cores, which was admitted with 2 GiB, and whose ledger has the PID 7.
fn row() -> Row {
    let holders = vec![Holder { pid: 7, driver_pid: None, held: Bytes(1) }];
    let (nothing, card) = (Bytes(0), Uuid(1));
    let usage = CardUsage {
        uuid: card,
        held: nothing,
        peak: nothing,
        refused: 0,
        busy: None,
        throttled: Duration::ZERO,
        holders,
    };
    Row {
        pod: Arc::default(),
        container: "main".into(),
        card,
        share: Some(Share { cores: "30".parse().ok(), ..Share::default() }),
        memory_limit: Some(Bytes::from_mib(1024)),
        admitted_memory: Some(Bytes::from_mib(2048)),
        usage: Some(usage),
        observed: Observed::default(),
    }
}

/// What is reported over ten surveys that each show one process, and in which of them.
fn reports(row: Row, mode: Mode, (pid, mib, busy): (u32, u64, f64)) -> Vec<(usize, String)> {
    // The second is what a ledger makes that names a card on which its tenant has never been.
    let (mut observations, mut rows) =
        (Observations::default(), [row, Row { container: "liar".into(), ..self::row() }]);
    let process = Process { pid: 4711, memory: Bytes::from_mib(mib), busy: Some(busy) };
    let sightings = [Sighting {
        pod_uid: String::new(),
        container: "main".into(),
        card: Uuid(1),
        process,
        pids: vec![4711, pid],
    }];
    let survey = |second| {
        observations.take_in(&sightings, &[rows[0].pod.clone()], Duration::from_secs(1));
        rows[0].observed = observations.of("", "main", Uuid(1)).unwrap().clone();
        observations.judge(&mut rows, mode).into_iter().map(move |(_, message)| (second, message))
    };
    (1..=10).flat_map(survey).collect()
}

#[test]
fn a_tenant_within_its_share_or_above_a_cut_is_left_alone() {
    assert_eq!(reports(row(), Mode::Dra, (7, 1024, 0.35)), []);
    assert_eq!(reports(row(), Mode::Dra, (7, 2048, 0.0)), []);
}

#[test]
fn each_violation_is_reported_once_and_within_ten_surveys() {
    assert_eq!(
        reports(row(), Mode::Dra, (7, 3000, 0.0)),
        [(3, "holds 3000 MiB with a share of 1024 MiB".into())]
    );
    assert_eq!(
        reports(row(), Mode::Dra, (7, 100, 0.9)),
        [(7, "takes 90% of the time with a share of 30%".into())]
    );
    assert_eq!(
        reports(row(), Mode::Dra, (8, 100, 0.0)),
        [(4, "has a process that runs without aliquot's library".into())]
    );
}

#[test]
fn a_pod_with_a_card_of_its_own_needs_no_share_in_attach_mode() {
    let stranger = || Row { share: None, memory_limit: None, usage: None, ..row() };
    assert_eq!(reports(stranger(), Mode::Attach, (7, 9000, 1.0)), []);
    assert_eq!(reports(stranger(), Mode::Dra, (7, 9000, 1.0)).len(), 1);
}
