//! Tests the watchdog's rules, by feeding the same processes through `observations` and `violations` for ten
//! polls. The container is [`ContainerReport::example`]: 30 cores, and 1 GiB after a resize from 2 GiB.

use aliquot_cluster::Mode;
use aliquot_share::attribution::BusyTime;
use aliquot_share::{Bytes, Uuid};

use super::observations::Observations;
use super::processes::ContainerProcess;
use super::report::ContainerReport;
use super::violations;
use crate::inventory::CardProcess;

/// The example's ledger lists this PID.
const PID_IN_LEDGER: u32 = 7;

/// Returns a process that runs under the shim, holds `mib`, and is alone responsible for its busy `fraction`.
fn process(mib: u64, fraction: f64) -> ContainerProcess {
    let busy = Some(BusyTime { fraction, contributors: 1 });
    ContainerProcess {
        pod_uid: String::new(),
        container: "main".into(),
        card: Uuid(1),
        usage: CardProcess { pid: 4711, memory: Bytes::from_mib(mib), busy },
        pids: vec![4711, PID_IN_LEDGER],
    }
}

/// Returns each violation that is reported, with the number of the poll that confirms it.
fn findings(report: ContainerReport, mode: Mode, processes: &[ContainerProcess]) -> Vec<(usize, String)> {
    // The second report is of a tenant whose ledger names this card, although the driver never shows it here.
    let mut reports = [report, ContainerReport { container: "forger".into(), ..ContainerReport::example() }];
    let mut observations = Observations::default();
    let poll = |number| {
        observations.add_poll(processes, &[reports[0].pod.clone()]);
        reports[0].observed = observations.get("", "main", Uuid(1)).unwrap().clone();
        let findings = violations::check(&mut observations, &mut reports, mode);
        findings.into_iter().map(move |finding| (number, finding.description))
    };
    (1..=10).flat_map(poll).collect()
}

fn findings_for_tenant(processes: &[ContainerProcess]) -> Vec<(usize, String)> {
    findings(ContainerReport::example(), Mode::Dra, processes)
}

#[test]
fn a_tenant_may_use_its_share_and_keep_the_memory_that_it_held_before_a_resize() {
    assert_eq!(findings_for_tenant(&[process(1024, 0.35)]), []);
    assert_eq!(findings_for_tenant(&[process(2048, 0.0)]), []);
}

#[test]
fn each_violation_is_reported_once_and_within_ten_polls() {
    assert_eq!(
        findings_for_tenant(&[process(3000, 0.0)]),
        [(3, "holds 3000 MiB with a share of 1024 MiB".into())]
    );
    assert_eq!(
        findings_for_tenant(&[process(100, 0.9)]),
        [(7, "takes 90% of the time with a share of 30%".into())]
    );
    let unshimmed = ContainerProcess { pids: vec![4711, PID_IN_LEDGER + 1], ..process(100, 0.0) };
    assert_eq!(
        findings_for_tenant(&[unshimmed]),
        [(4, "has a process that runs without aliquot's library".into())]
    );
}

#[test]
fn time_that_may_be_a_neighbours_is_never_held_against_a_tenant() {
    let mixed = |fraction, contributors| {
        let mut process = process(100, fraction);
        process.usage.busy = Some(BusyTime { fraction, contributors });
        process
    };
    assert_eq!(findings_for_tenant(&[mixed(0.75, 2)]), []);
    assert_eq!(findings_for_tenant(&[mixed(0.45, 3), mixed(0.45, 3)]), []);
    assert_eq!(
        findings_for_tenant(&[mixed(0.45, 2), mixed(0.45, 2)]),
        [(7, "takes 90% of the time with a share of 30%".into())]
    );
}

#[test]
fn a_pod_with_a_card_of_its_own_needs_no_share_in_attach_mode() {
    let without_share =
        || ContainerReport { share: None, memory_limit: None, ledger: None, ..ContainerReport::example() };
    assert_eq!(findings(without_share(), Mode::Attach, &[process(9000, 1.0)]), []);
    assert_eq!(
        findings(without_share(), Mode::Dra, &[process(9000, 1.0)]),
        [(4, "has no share, but runs".into())]
    );
}
