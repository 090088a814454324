//! The metrics, in Prometheus' text format.

use std::fmt::Write;

use crate::Agent;
use crate::driver::{Condition, Found, Survey};
use crate::tenants::{self, Allotted, Row};
use crate::watchdog::Violation;

/// A name without the common prefix, what it means, and how to get it. Those that end in `_total` are counters.
type Metric<Source> = (&'static str, &'static str, fn(Source) -> Option<f64>);

fn container_metrics<'a>() -> [Metric<&'a Row>; 9] {
    [
        ("memory_limit_bytes", "The memory share.", |it| it.memory_limit.map(|limit| limit.0 as f64)),
        ("memory_used_bytes", "What the driver holds for the container.", |it| {
            Some(it.memory_used().0 as f64)
        }),
        ("memory_peak_bytes", "The most that it has held.", |it| Some(it.memory_peak().0 as f64)),
        ("driver_memory_bytes", "The driver's own figure, which the container cannot forge.", |it| {
            Some(it.observed.memory.0 as f64)
        }),
        ("cores_limit_ratio", "The share of the card's time.", Row::cores_limit),
        ("refused_allocations_total", "Allocations refused at the limit.", |it| Some(it.refused() as f64)),
        ("busy_seconds_total", "Time for which the card ran its kernels.", Row::busy_seconds),
        ("throttled_seconds_total", "Time for which it waited for its share.", |it| {
            Some(it.throttled_seconds())
        }),
        ("limit_enforced", "Whether it has a share and is seen to be held to it.", |it| {
            Some(it.is_enforced().into())
        }),
    ]
}

fn card_metrics<'a>() -> [Metric<&'a (&'a Found, Allotted)>; 10] {
    [
        ("healthy", "Whether the card works and is not in MIG mode.", |(it, _)| {
            Some((it.condition == Condition::Healthy).into())
        }),
        ("mig_enabled", "Whether it is in MIG mode.", |(it, _)| {
            Some((it.condition == Condition::Mig).into())
        }),
        ("memory_total_bytes", "The card's size.", |(it, _)| Some(it.total.0 as f64)),
        ("memory_usable_bytes", "Its size less what the driver keeps.", |(it, _)| Some(it.usable.0 as f64)),
        ("memory_used_bytes", "What all processes hold.", |(it, _)| Some(it.load.used.0 as f64)),
        ("memory_allotted_bytes", "What is promised to shares.", |(_, it)| Some(it.memory.0 as f64)),
        ("cores_allotted_ratio", "The part of its time that is promised.", |(_, it)| Some(it.cores)),
        ("utilization_ratio", "The part of the time in which a kernel ran.", |(it, _)| {
            it.load.utilisation.map(|percent| f64::from(percent) / 100.0)
        }),
        ("temperature_celsius", "The temperature of its chip.", |(it, _)| it.load.celsius.map(f64::from)),
        ("power_watts", "The power that it draws.", |(it, _)| it.load.watts),
    ]
}

pub fn render(agent: &Agent, is_ready: bool, survey: &Survey, rows: &[Row]) -> String {
    let (mut text, node) = (String::with_capacity(rows.len() * 2500 + 8192), agent.options.node.as_str());
    let labels_of = |Row { pod, container, card, .. }: &Row| {
        let of_pod = [("namespace", &*pod.namespace), ("pod", &pod.name), ("workload", &pod.workload)];
        labels(
            &[&of_pod[..], &[("container", container), ("node", node), ("card", &card.to_string())]].concat(),
        )
    };
    let rows_labelled = Vec::from_iter(rows.iter().map(|row| (labels_of(row), row)));
    for (name, help, value) in container_metrics() {
        let series = rows_labelled.iter().filter_map(|(labels, row)| Some((labels, value(row)?)));
        family(&mut text, &format!("container_{name}"), help, series);
    }
    let violations = rows_labelled.iter().flat_map(|(labels, row)| {
        let found = Violation::ALL.into_iter().filter(|&kind| row.observed.is_guilty_of(kind));
        found.map(move |kind| (format!("{labels},kind=\"{}\"", kind.label()), 1.0))
    });
    family(&mut text, "container_violation", "There while the driver shows it past its share.", violations);

    let card =
        |card: &'_ Found| labels(&[("node", node), ("card", &card.uuid.to_string()), ("model", &card.model)]);
    let cards = Vec::from_iter(
        survey.cards.iter().map(|it| (card(it), (it, tenants::allotted(agent, it.uuid, rows)))),
    );
    for (name, help, value) in card_metrics() {
        let series = cards.iter().filter_map(|(labels, card)| Some((labels, value(card)?)));
        family(&mut text, &format!("card_{name}"), help, series);
    }

    let version = survey.driver.iter().flatten().map(|it| (labels(&[("node", node), ("version", it)]), 1.0));
    family(&mut text, "driver_info", "The version of NVIDIA's driver.", version);
    family(
        &mut text,
        "agent_ready",
        "Whether the agent is ready.",
        [(labels(&[("node", node)]), is_ready.into())],
    );
    text
}

fn labels(pairs: &[(&str, &str)]) -> String {
    let escape = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    Vec::from_iter(pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value)))).join(",")
}

fn family(
    text: &mut String,
    name: &str,
    help: &str,
    series: impl IntoIterator<Item = (impl AsRef<str>, f64)>,
) {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let _ = writeln!(text, "# HELP aliquot_{name} {help}\n# TYPE aliquot_{name} {kind}");
    for (labels, value) in series {
        let _ = writeln!(text, "aliquot_{name}{{{}}} {value}", labels.as_ref());
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_label_stays_one_label() {
        assert_eq!(super::labels(&[("workload", "a\"} 1\nb\\")]), r#"workload="a\"} 1\nb\\""#);
    }
}
