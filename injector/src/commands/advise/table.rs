//! Writes the advice for people: a table of containers, the annotations to paste, and the cards that would be saved.

use std::io::{self, Write};

use aliquot_share::Bytes;

use super::report::{Advice, CardCounts, Report, Workload};
use crate::output::{self, counted};

const HEADING: [&str; 9] =
    ["WORKLOAD", "CONTAINER", "MEMORY", "PEAK", "ADVISED", "CORES", "BUSIEST", "ADVISED", "WHY"];

/// Writes the whole report.
pub fn write(report: &Report, out: &mut impl Write) -> io::Result<()> {
    let mut rows = vec![HEADING.map(String::from)];
    for workload in &report.workloads {
        rows.extend(workload.containers.iter().map(|advice| row(workload, advice)));
    }
    output::write_table(&mut *out, rows)?;

    for workload in report.workloads.iter().filter(|workload| !workload.annotations.is_empty()) {
        writeln!(out, "\n# {}", title(workload))?;
        // In reverse order memory comes before cores, as it does in the table.
        for (key, value) in workload.annotations.iter().rev() {
            writeln!(out, "{key}: {value:?}")?;
        }
    }

    match &report.cards {
        Some(cards) => write_card_counts(cards, out),
        None => writeln!(out, "\nCards are not counted: no running container is on a card that has metrics."),
    }
}

fn title(workload: &Workload) -> String {
    format!("{}/{}", workload.namespace, workload.workload)
}

fn row(workload: &Workload, Advice { container, record, advised, reason }: &Advice) -> [String; 9] {
    let size = |size: Option<Bytes>| size.map_or("-".into(), output::size);
    let percent = |percent: Option<f64>| {
        percent.map_or("-".into(), |percent| format!("{}%", (percent * 10.0).round() / 10.0))
    };
    [
        title(workload),
        container.clone(),
        size(record.share.memory),
        size(Some(record.memory_peak)),
        size(advised.memory),
        percent(record.share.cores),
        percent(record.busy_percent),
        percent(advised.cores),
        reason.text().into(),
    ]
}

fn write_card_counts(cards: &CardCounts, out: &mut impl Write) -> io::Result<()> {
    let CardCounts { in_use, packed_as_they_are, packed_as_advised, saved } = *cards;
    let outcome = match saved {
        0 => "saves no card".into(),
        1.. => format!("saves {}", counted(saved as usize, "card")),
        _ => format!("takes {} more", counted(-saved as usize, "card")),
    };
    let in_use = counted(in_use, "card");
    writeln!(
        out,
        "\nThe running pods are on {in_use}, and packed as they are they would fit on {packed_as_they_are}."
    )?;
    writeln!(out, "With these shares they would fit on {packed_as_advised}, which {outcome}.")
}
