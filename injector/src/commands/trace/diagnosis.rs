//! Says in plain sentences what stands out in a process's figures. Each rule is a function that may return one
//! finding.

use aliquot_share::limiter::Reason;

use super::figures::{Finding, Process};

/// A shorter trace is not judged, because a tenant's initial credit and NVML's lag would look like faults in it.
const MIN_SECONDS: f64 = 2.0;
/// With fewer timings than this, the percentage of clean ones means little.
const MIN_TIMINGS: usize = 20;
/// If a smaller percentage of the timings is clean, many kernels have no clean timing at all.
const FEW_CLEAN_PERCENT: f64 = 20.0;
/// A condition is reported only if it lasted for this percentage of the time. For example, every process is unmanaged
/// for a moment at its start, until it has an activity record.
const LASTING_PERCENT: f64 = 25.0;
/// A card counts as full from this utilisation, because switches between tenants keep it a little under 100%.
const FULL_CARD_PERCENT: f64 = 90.0;
/// A difference of this many percentage points is more than the limiter's usual error.
const NOTABLE_POINTS: f64 = 5.0;
/// NVML's utilisation lags and is rounded, so it may differ from the charges by up to this many points.
const NVML_TOLERANCE_POINTS: f64 = 10.0;

fn finding(kind: &'static str, text: impl Into<String>) -> Option<Finding> {
    Some(Finding { kind, text: text.into() })
}

/// Applies every rule to a process, and returns what they find.
pub fn findings(process: &Process) -> Vec<Finding> {
    if process.covered_seconds < MIN_SECONDS {
        let text = format!("It was traced for under {MIN_SECONDS} s, which is too short to judge.");
        return Vec::from_iter(finding("too_short", text));
    }
    [over_share, under_share, yielding, keeping_a_floor, unmanaged, timings, nvml]
        .iter()
        .filter_map(|rule| rule(process))
        .collect()
}

fn over_share(process: &Process) -> Option<Finding> {
    let (charged, asked) = process.charged_percent.zip(process.asked_percent)?;
    if charged < asked + NOTABLE_POINTS {
        return None;
    }
    let figures = format!("It was charged {charged:.0}% of the card against a share of {asked:.0}%");
    match process.limits.iter().any(|limits| limits.qos.burst) {
        true => finding("burst", format!("{figures}, which its burst allows while others are idle.")),
        false => finding(
            "over_share",
            format!("{figures}, with no burst. Look for kernels that are long beside the time covered."),
        ),
    }
}

fn under_share(process: &Process) -> Option<Finding> {
    let (charged, asked) = process.charged_percent.zip(process.asked_percent)?;
    let is_notable = |percent: &f64| *percent >= NOTABLE_POINTS;
    let full = process.nvml.utilisation_percent.filter(|&busy| busy >= FULL_CARD_PERCENT);
    if process.sharing.shortfall_percent.as_ref().is_some_and(is_notable) {
        let figures = format!("It wanted more, and was charged {charged:.0}% against a share of {asked:.0}%");
        return match full {
            Some(busy) => finding(
                "short_on_full_card",
                format!(
                    "{figures}. The card was {busy:.0}% busy, so its tenants together want more time than it has."
                ),
            ),
            None => finding("short", format!("{figures}, although NVML did not show a full card.")),
        };
    }
    if let Some(given) = process.sharing.others_shortfall_percent.filter(is_notable) {
        let text =
            format!("A neighbour fell {given:.0}% short of its share, so this process gave up as much.");
        return finding("shared_a_shortfall", text);
    }
    let throttles = process.waits.iter().filter(|waits| waits.reason.is_throttle());
    let throttled: f64 = throttles.filter_map(|waits| waits.percent).sum();
    if charged > asked - NOTABLE_POINTS || throttled >= NOTABLE_POINTS {
        return None;
    }
    let mut text =
        "It used less than its share and hardly waited, so the limiter did not slow it.".to_owned();
    text.extend(full.map(|busy| format!(" The card was {busy:.0}% busy, so other processes may have.")));
    finding("not_throttled", text)
}

fn yielding(process: &Process) -> Option<Finding> {
    let waits = process.waits.iter().find(|waits| waits.reason == Reason::Priority)?;
    let part = waits.percent.filter(|&part| part >= LASTING_PERCENT)?;
    finding(
        "yielded",
        format!("It has low priority, and yielded to a tenant of high priority for {part:.0}% of the time."),
    )
}

fn keeping_a_floor(process: &Process) -> Option<Finding> {
    let waits = process.waits.iter().find(|waits| waits.reason == Reason::Floor)?;
    let part = waits.percent.filter(|&part| part >= LASTING_PERCENT)?;
    finding(
        "yielded_to_a_floor",
        format!("It has booked no cores, and left the card to booked tenants for {part:.0}% of the time."),
    )
}

fn unmanaged(process: &Process) -> Option<Finding> {
    let part = process.nvml.unmanaged_percent.filter(|&part| part >= LASTING_PERCENT)?;
    let mut text = format!(
        "An unmanaged process was on the card for {part:.0}% of the time. It has no activity record on this \
         process's board, so it takes no turns, and its work may be in the timings."
    );
    if process.nvml.has_samples == Some(false) {
        text += " NVML gives no samples here, so it counts as busy even while it is idle.";
    }
    finding("unmanaged", text)
}

fn timings(process: &Process) -> Option<Finding> {
    if process.timings.count == 0 && process.launches_per_second > Some(0.0) {
        return finding(
            "no_timings",
            "No launch was timed, so the charges come only from NVML's utilisation of the card.",
        );
    }
    let is_few = |clean: &f64| *clean < FEW_CLEAN_PERCENT && process.timings.count >= MIN_TIMINGS;
    let clean = process.timings.clean_percent.filter(is_few)?;
    let figures = format!("Few of its timings were clean ({clean:.0}%), so its estimates are less exact");
    match process.sharing.most_neighbours {
        0 => finding(
            "few_clean_no_board",
            format!(
                "{figures}. It saw no neighbour: if the card has other tenants, give them all one board."
            ),
        ),
        _ => finding(
            "few_clean",
            format!("{figures}. Other processes had work on the card during the other timings."),
        ),
    }
}

fn nvml(process: &Process) -> Option<Finding> {
    let Some(busy) = process.nvml.utilisation_percent else {
        return finding("no_nvml", "NVML gave no utilisation, so nothing checked the charges.");
    };
    let is_alone = process.sharing.most_neighbours == 0 && process.nvml.most_unmanaged == 0;
    let charged = process
        .charged_percent
        .filter(|charged| is_alone && (charged - busy).abs() >= NVML_TOLERANCE_POINTS)?;
    finding(
        "nvml_disagrees",
        format!(
            "It saw no other process on the card, yet it was charged {charged:.0}% while NVML showed {busy:.0}%. \
             Either the estimates are wrong, or NVML hides another process from it."
        ),
    )
}

#[cfg(test)]
mod tests {
    use aliquot_share::limiter::Snapshot;

    use crate::commands::trace::fixtures::*;

    #[track_caller]
    fn assert_finds(text: &str, kinds: &[&str]) {
        assert_eq!(Vec::from_iter(only_process(text).findings.iter().map(|finding| finding.kind)), kinds);
    }

    #[test]
    fn a_process_that_is_held_to_its_share_has_no_finding() {
        assert_finds(&steady(|_| {}), &[]);
    }

    #[test]
    fn long_waits_for_a_higher_priority_are_named() {
        assert_finds(&steady(|_| {}).replace(r#""tokens""#, r#""priority""#), &["yielded"]);
        assert_finds(&steady(|_| {}).replace(r#""tokens""#, r#""floor""#), &["yielded_to_a_floor"]);
    }

    #[test]
    fn a_short_trace_is_not_judged() {
        assert_finds(&(limits(0, Some(5.0)) + &snapshot(200, |_| {})), &["too_short"]);
    }

    #[test]
    fn going_over_the_share_is_a_fault_only_without_a_burst() {
        let over = steady(|snapshot| {
            (snapshot.charged, snapshot.load.utilisation) = (2 * snapshot.charged, Some(60))
        });
        assert_finds(&over, &["over_share"]);
        assert_finds(&over.replace(r#""burst":false"#, r#""burst":true"#), &["burst"]);
    }

    #[test]
    fn staying_under_the_share_is_explained_by_its_cause() {
        let under = |change: fn(&mut Snapshot)| {
            steady(|snapshot| {
                (snapshot.charged, snapshot.neighbours) = (snapshot.charged / 2, 1);
                change(snapshot);
            })
        };
        assert_finds(
            &under(|snapshot| (snapshot.shortfall, snapshot.load.utilisation) = (500, Some(99))),
            &["short_on_full_card"],
        );
        assert_finds(&under(|snapshot| snapshot.shortfall = 500), &["short"]);
        assert_finds(&under(|snapshot| snapshot.others_shortfall = 500), &["shared_a_shortfall"]);
        assert_finds(&under(|_| {}).replace("tokens", "queue"), &["not_throttled"]);
        assert_finds(&under(|_| {}), &[]);
    }

    #[test]
    fn an_unmanaged_process_is_named_only_if_it_stays() {
        assert_finds(&(steady(|_| {}) + &snapshot(10_200, |snapshot| snapshot.load.unmanaged = 1)), &[]);
        for (sampled, lacks_samples) in [(None, true), (Some(vec![]), false)] {
            let text = steady(|snapshot| snapshot.load.unmanaged = 1) + &reading(5, sampled);
            assert_finds(&text, &["unmanaged"]);
            assert_eq!(only_process(&text).findings[0].text.contains("no samples"), lacks_samples);
        }
    }

    #[test]
    fn few_clean_timings_point_to_the_board_only_if_no_neighbour_was_seen() {
        let dirty = |text: String| text.replace(r#""is_clean":true"#, r#""is_clean":false"#);
        assert_finds(&dirty(steady(|_| {})), &["few_clean_no_board"]);
        assert_finds(&dirty(steady(|snapshot| snapshot.neighbours = 1)), &["few_clean"]);
    }

    #[test]
    fn missing_timings_and_a_missing_or_different_utilisation_are_named() {
        let text = steady(|_| {});
        let untimed = text.split_inclusive('\n').filter(|line| !line.contains("timing"));
        assert_finds(&String::from_iter(untimed), &["no_timings"]);
        assert_finds(&steady(|snapshot| snapshot.load.utilisation = None), &["no_nvml"]);
        assert_finds(&steady(|snapshot| snapshot.load.utilisation = Some(60)), &["nvml_disagrees"]);
    }
}
