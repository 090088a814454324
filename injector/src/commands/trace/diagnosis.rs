//! Says in plain sentences what stands out in a process's figures.

use aliquot_share::limiter::Reason;
use serde::Serialize;

use super::summary::Process;

/// In less time, the credit that a tenant starts with and NVML's lag would look like faults.
const ENOUGH_SECONDS: f64 = 2.0;
/// Fewer timings than this say nothing about how many are clean.
const ENOUGH_TIMINGS: usize = 20;
/// Under this percentage of clean timings, many kernels have none.
const FEW_CLEAN: f64 = 20.0;
/// A process that starts is unmanaged until it has a notice, so it matters only above this percentage of the time.
const LASTING: f64 = 25.0;
/// Handovers keep a full card a little under 100% busy.
const FULL_CARD: f64 = 90.0;
/// A percentage, or a difference in points, that is more than the limiter's usual error.
const NOTABLE: f64 = 5.0;
/// NVML lags and rounds, so it must differ from the charges by this many points.
const DISAGREEMENT: f64 = 10.0;

#[derive(Serialize)]
pub struct Finding {
    /// A name for scripts, which stays when the text changes.
    pub kind: &'static str,
    pub text: String,
}

fn finding(kind: &'static str, text: impl Into<String>) -> Option<Finding> {
    Some(Finding { kind, text: text.into() })
}

pub fn findings(process: &Process) -> Vec<Finding> {
    if process.covered_seconds < ENOUGH_SECONDS {
        let text = format!("It was traced for under {ENOUGH_SECONDS} s, which is too short to judge.");
        return Vec::from_iter(finding("too_short", text));
    }
    [over_share, under_share, yielding, unmanaged, timings, nvml]
        .iter()
        .filter_map(|rule| rule(process))
        .collect()
}

fn over_share(process: &Process) -> Option<Finding> {
    let (charged, asked) = process.charged_percent.zip(process.asked_percent)?;
    if charged < asked + NOTABLE {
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
    let is_notable = |percent: &f64| *percent >= NOTABLE;
    let full = process.nvml.utilisation_percent.filter(|&busy| busy >= FULL_CARD);
    if process.sharing.shortfall_percent.as_ref().is_some_and(is_notable) {
        let figures = format!("It wanted more, and was charged {charged:.0}% against a share of {asked:.0}%");
        return match full {
            Some(busy) => finding(
                "short_on_full_card",
                format!("{figures}. The card was {busy:.0}% busy, so more is asked of it than it has."),
            ),
            None => finding("short", format!("{figures}, although NVML did not show a full card.")),
        };
    }
    if let Some(given) = process.sharing.others_shortfall_percent.filter(is_notable) {
        let text =
            format!("A neighbour fell {given:.0}% short of its share, so this process gave up as much.");
        return finding("gave_way", text);
    }
    let throttles = process.waits.iter().filter(|waits| waits.reason.is_throttle());
    let throttled: f64 = throttles.filter_map(|waits| waits.percent).sum();
    if charged > asked - NOTABLE || throttled >= NOTABLE {
        return None;
    }
    let mut text =
        "It used less than its share and hardly waited, so the limiter did not slow it.".to_owned();
    text.extend(full.map(|busy| format!(" The card was {busy:.0}% busy, so other processes may have.")));
    finding("not_held_back", text)
}

fn yielding(process: &Process) -> Option<Finding> {
    let waits = process.waits.iter().find(|waits| waits.reason == Reason::Priority)?;
    let part = waits.percent.filter(|&part| part >= LASTING)?;
    finding(
        "yielded",
        format!("It has low priority, and yielded to a tenant of high priority for {part:.0}% of the time."),
    )
}

fn unmanaged(process: &Process) -> Option<Finding> {
    let part = process.nvml.unmanaged_percent.filter(|&part| part >= LASTING)?;
    let mut text = format!(
        "An unmanaged process was on the card for {part:.0}% of the time. It has no notice on this \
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
            "No launch was timed, so the charges rest on NVML's figure for the card.",
        );
    }
    let is_few = |clean: &f64| *clean < FEW_CLEAN && process.timings.count >= ENOUGH_TIMINGS;
    let clean = process.timings.clean_percent.filter(is_few)?;
    let figures = format!("Few of its timings were clean ({clean:.0}%), so its estimates are less exact");
    match process.sharing.most_neighbours {
        0 => finding(
            "few_clean_no_board",
            format!(
                "{figures}. It saw no neighbour: if the card has other tenants, give them all one board."
            ),
        ),
        _ => finding("few_clean", format!("{figures}. Others had work on the card during the rest.")),
    }
}

fn nvml(process: &Process) -> Option<Finding> {
    let Some(busy) = process.nvml.utilisation_percent else {
        return finding("no_nvml", "NVML gave no utilisation, so nothing checked the charges.");
    };
    let is_alone = process.sharing.most_neighbours == 0 && process.nvml.most_unmanaged == 0;
    let charged = process.charged_percent.filter(|it| is_alone && (it - busy).abs() >= DISAGREEMENT)?;
    finding(
        "nvml_disagrees",
        format!(
            "It saw nobody else on the card, yet it was charged {charged:.0}% while NVML showed {busy:.0}%. \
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
        assert_eq!(Vec::from_iter(only_process(text).findings.iter().map(|it| it.kind)), kinds);
    }

    #[test]
    fn a_process_that_is_held_to_its_share_has_no_finding() {
        assert_finds(&steady(|_| {}), &[]);
    }

    #[test]
    fn long_waits_for_a_higher_priority_are_named() {
        assert_finds(&steady(|_| {}).replace(r#""tokens""#, r#""priority""#), &["yielded"]);
    }

    #[test]
    fn a_short_trace_is_not_judged() {
        assert_finds(&(limits(0, Some(5.0)) + &snapshot(200, |_| {})), &["too_short"]);
    }

    #[test]
    fn going_over_the_share_is_a_fault_only_without_a_burst() {
        let over = steady(|it| (it.charged, it.load.utilisation) = (2 * it.charged, Some(60)));
        assert_finds(&over, &["over_share"]);
        assert_finds(&over.replace(r#""burst":false"#, r#""burst":true"#), &["burst"]);
    }

    #[test]
    fn staying_under_the_share_is_put_down_to_its_cause() {
        let under = |change: fn(&mut Snapshot)| {
            steady(|it| {
                (it.charged, it.neighbours) = (it.charged / 2, 1);
                change(it);
            })
        };
        assert_finds(
            &under(|it| (it.shortfall, it.load.utilisation) = (500, Some(99))),
            &["short_on_full_card"],
        );
        assert_finds(&under(|it| it.shortfall = 500), &["short"]);
        assert_finds(&under(|it| it.others_shortfall = 500), &["gave_way"]);
        assert_finds(&under(|_| {}).replace("tokens", "queue"), &["not_held_back"]);
        assert_finds(&under(|_| {}), &[]);
    }

    #[test]
    fn an_unmanaged_process_is_named_only_if_it_stays() {
        assert_finds(&(steady(|_| {}) + &snapshot(10_200, |it| it.load.unmanaged = 1)), &[]);
        for (sampled, is_blind) in [(None, true), (Some(vec![]), false)] {
            let text = steady(|it| it.load.unmanaged = 1) + &reading(5, sampled);
            assert_finds(&text, &["unmanaged"]);
            assert_eq!(only_process(&text).findings[0].text.contains("no samples"), is_blind);
        }
    }

    #[test]
    fn few_clean_timings_point_to_the_board_only_if_no_neighbour_was_seen() {
        let dirty = |text: String| text.replace(r#""is_clean":true"#, r#""is_clean":false"#);
        assert_finds(&dirty(steady(|_| {})), &["few_clean_no_board"]);
        assert_finds(&dirty(steady(|it| it.neighbours = 1)), &["few_clean"]);
    }

    #[test]
    fn missing_timings_and_a_missing_or_different_utilisation_are_named() {
        let text = steady(|_| {});
        let untimed = text.split_inclusive('\n').filter(|line| !line.contains("timing"));
        assert_finds(&String::from_iter(untimed), &["no_timings"]);
        assert_finds(&steady(|it| it.load.utilisation = None), &["no_nvml"]);
        assert_finds(&steady(|it| it.load.utilisation = Some(60)), &["nvml_disagrees"]);
    }
}
