//! Formats the reports in Prometheus' text format, for `http`. Every figure is already in a report, so the agent
//! needs no metrics library. `docs/metrics.md` explains each metric, and the chart's dashboard and alerts query them.

use std::collections::BTreeMap;
use std::fmt::Write;

use aliquot_cluster::text::printable;
use aliquot_share::attribution::{Taker, TakerKind};

use super::observations::Violation;
use super::report::{CardReport, ContainerReport};
use crate::inventory::Condition;

/// A label's value is cut at this length. The longest real one is a kind and a name of 253 characters.
const MAX_LABEL_CHARS: usize = 512;

/// Holds everything that one scrape reports.
pub struct Scrape<'a> {
    pub node: &'a str,
    pub is_ready: bool,
    pub driver_version: Option<&'a str>,
    pub cards: &'a [CardReport<'a>],
    pub containers: &'a [ContainerReport],
}

/// Defines a metric that has one series for each report of type `R`.
struct Metric<R> {
    /// The name lacks the prefix `aliquot_`. A name that ends in `_total` is a counter, and any
    /// other is a gauge.
    name: &'static str,
    help: &'static str,
    /// A report has no series if this returns `None`.
    value: fn(&R) -> Option<f64>,
}

const CONTAINER_METRICS: [Metric<ContainerReport>; 10] = [
    Metric {
        name: "container_memory_limit_bytes",
        help: "The memory share.",
        value: |report| report.memory_limit.map(|limit| limit.0 as f64),
    },
    Metric {
        name: "container_memory_used_bytes",
        help: "What the driver holds for the container.",
        value: |report| Some(report.memory_used().0 as f64),
    },
    Metric {
        name: "container_memory_peak_bytes",
        help: "The most that it has held.",
        value: |report| Some(report.memory_peak().0 as f64),
    },
    Metric {
        name: "container_driver_memory_bytes",
        help: "The driver's own figure, which the container cannot forge.",
        value: |report| Some(report.observed.memory.0 as f64),
    },
    Metric {
        name: "container_cores_limit_ratio",
        help: "The share of the card's time.",
        value: ContainerReport::cores_limit,
    },
    Metric {
        name: "container_refused_allocations_total",
        help: "Allocations refused at the limit.",
        value: |report| Some(report.refused_allocations() as f64),
    },
    Metric {
        name: "container_busy_seconds_total",
        help: "Time for which the card ran its kernels.",
        value: |report| report.busy_seconds,
    },
    Metric {
        name: "container_missed_seconds_total",
        help: "Booked card time that it wanted and did not get.",
        value: ContainerReport::missed_seconds,
    },
    Metric {
        name: "container_throttled_seconds_total",
        help: "Time for which it waited for its share.",
        value: |report| Some(report.throttled_seconds()),
    },
    Metric {
        name: "container_limit_enforced",
        help: "Whether it has a share and is seen to be held to it.",
        value: |report| Some(report.is_enforced().into()),
    },
];

// This is a function because a constant cannot be generic over the reports' lifetime.
fn card_metrics<'a>() -> [Metric<CardReport<'a>>; 11] {
    [
        Metric {
            name: "card_healthy",
            help: "Whether the card works and is not in MIG mode.",
            value: |report| {
                Some(matches!(report.card.condition, Condition::Healthy | Condition::NoMemoryFigures).into())
            },
        },
        Metric {
            name: "card_mig_enabled",
            help: "Whether it is in MIG mode.",
            value: |report| Some((report.card.condition == Condition::Mig).into()),
        },
        Metric {
            name: "card_memory_total_bytes",
            help: "The card's size.",
            value: |report| report.card.has_size().then_some(report.card.total.0 as f64),
        },
        Metric {
            name: "card_memory_usable_bytes",
            help: "Its size less what the driver keeps.",
            value: |report| report.card.has_size().then_some(report.card.usable.0 as f64),
        },
        Metric {
            name: "card_memory_used_bytes",
            help: "What all processes hold.",
            value: |report| report.card.has_size().then_some(report.card.load.used.0 as f64),
        },
        Metric {
            name: "card_memory_allotted_bytes",
            help: "What is promised to shares.",
            value: |report| Some(report.allotted_memory.0 as f64),
        },
        Metric {
            name: "card_cores_allotted_ratio",
            help: "The part of its time that is promised.",
            value: |report| Some(report.allotted_cores),
        },
        Metric {
            name: "card_utilization_ratio",
            help: "The part of the time in which a kernel ran.",
            value: |report| report.card.load.utilisation.map(|percent| f64::from(percent) / 100.0),
        },
        Metric {
            name: "card_unmanaged_busy_seconds_total",
            help: "Time for which it ran the kernels of processes outside aliquot.",
            value: |report| report.unmanaged_seconds,
        },
        Metric {
            name: "card_temperature_celsius",
            help: "The temperature of its chip.",
            value: |report| report.card.load.celsius.map(f64::from),
        },
        Metric {
            name: "card_power_watts",
            help: "The power that it draws.",
            value: |report| report.card.load.watts,
        },
    ]
}

/// Returns the body of the answer to a scrape.
pub fn render(scrape: &Scrape) -> String {
    let Scrape { node, is_ready, driver_version, cards, containers } = *scrape;
    // Each container adds about 2.5 kB. Reserving that avoids copying a large text as it grows.
    let mut text = String::with_capacity(containers.len() * 2500 + 8192);

    let containers: Vec<_> =
        containers.iter().map(|report| (container_labels(node, report), report)).collect();
    write_metrics(&mut text, &CONTAINER_METRICS, &containers);
    let violations = containers.iter().flat_map(|(labels, report)| {
        let kinds = Violation::ALL.into_iter().filter(|&kind| report.observed.has_violation(kind));
        kinds.map(move |kind| (format!("{labels},kind=\"{}\"", kind.label()), 1.0))
    });
    write_family(
        &mut text,
        "container_violation",
        "There while the driver shows it past its share.",
        violations,
    );

    let cards: Vec<_> = cards.iter().map(|report| (card_labels(node, report), report)).collect();
    write_metrics(&mut text, &card_metrics(), &cards);
    let takers = cards.iter().flat_map(|(card, report)| {
        taker_series(&report.time.takers)
            .into_iter()
            .map(move |(taker, ratio)| (format!("{card},{taker}"), ratio))
    });
    write_family(&mut text, "card_taker_ratio", "Who takes its time, while a container is short.", takers);

    let driver = driver_version.map(|version| (labels(&[("node", node), ("version", version)]), 1.0));
    write_family(&mut text, "driver_info", "The version of NVIDIA's driver.", driver);
    let readiness = (labels(&[("node", node)]), is_ready.into());
    write_family(&mut text, "agent_ready", "Whether the agent is ready.", [readiness]);
    text
}

fn container_labels(node: &str, report: &ContainerReport) -> String {
    labels(&[
        ("namespace", &report.pod.namespace),
        ("pod", &report.pod.name),
        ("workload", &report.pod.workload),
        ("container", &report.container),
        ("node", node),
        ("card", &report.card.to_string()),
    ])
}

fn card_labels(node: &str, report: &CardReport) -> String {
    labels(&[("node", node), ("card", &report.card.uuid.to_string()), ("model", &report.card.model)])
}

/// Returns the formatted labels of each taker, with its part of the card's time. Processes that have the same command
/// name are added up, because a label with a PID would make a new series for every process.
fn taker_series(takers: &[Taker]) -> BTreeMap<String, f64> {
    let mut series = BTreeMap::new();
    for Taker { kind, tenant, command, percent, .. } in takers {
        let command = command.as_deref().unwrap_or("a process");
        let (kind, name) = match (kind, tenant) {
            (TakerKind::Tenant, _) => ("tenant", tenant.clone().unwrap_or_default()),
            (TakerKind::Unmanaged, Some(container)) => ("unmanaged", format!("{command} in {container}")),
            (TakerKind::Unmanaged, None) => ("unmanaged", command.into()),
            (TakerKind::Overbooking, _) => ("overbooking", "overbooking".into()),
            (TakerKind::Unknown, _) => ("unknown", "context switches or hidden processes".into()),
        };
        *series.entry(labels(&[("kind", kind), ("taker", &name)])).or_default() += percent / 100.0;
    }
    series
}

/// Formats labels as `a="1",b="2"`. Values are escaped, because a pod's owner chooses some of them.
fn labels(pairs: &[(&str, &str)]) -> String {
    let escape = |value: &str| printable(value, MAX_LABEL_CHARS).replace('\\', r"\\").replace('"', "\\\"");
    let formatted: Vec<_> =
        pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value))).collect();
    formatted.join(",")
}

/// Writes each metric, with a series for each report. A report comes paired with its formatted labels.
fn write_metrics<R>(text: &mut String, metrics: &[Metric<R>], reports: &[(String, &R)]) {
    for Metric { name, help, value } in metrics {
        let series = reports.iter().filter_map(|(labels, report)| Some((labels, value(report)?)));
        write_family(text, name, help, series);
    }
}

/// Writes one metric's header, and then a line for each pair of formatted labels and value.
fn write_family(
    text: &mut String,
    name: &str,
    help: &str,
    series: impl IntoIterator<Item = (impl AsRef<str>, f64)>,
) {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    // Writing to a `String` cannot fail.
    let _ = writeln!(text, "# HELP aliquot_{name} {help}\n# TYPE aliquot_{name} {kind}");
    for (labels, value) in series {
        let _ = writeln!(text, "aliquot_{name}{{{}}} {value}", labels.as_ref());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processes_with_one_command_name_are_one_series() {
        let process = |pid, percent| Taker {
            kind: TakerKind::Unmanaged,
            tenant: None,
            pid: Some(pid),
            command: Some("py\"thon".into()),
            percent,
        };
        let series = Vec::from_iter(taker_series(&[process(1, 25.0), process(2, 50.0)]));
        assert_eq!(series, [(r#"kind="unmanaged",taker="py\"thon""#.into(), 0.75)]);
    }

    #[test]
    fn a_labels_value_cannot_end_the_label_or_the_line() {
        assert_eq!(labels(&[("workload", "a\"} 1\n\rb\\")]), r#"workload="a\"} 1\\n\\rb\\""#);
    }
}
