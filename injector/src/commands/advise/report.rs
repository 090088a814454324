//! The advice, as a table and as JSON.

use std::collections::BTreeMap;
use std::io::{self, Write};

use aliquot_share::Bytes;
use serde::Serialize;

use super::fit::Reason;
use super::history::{Allotment, Record, Subject};
use crate::output::{self, counted};

#[derive(Serialize)]
pub struct Report {
    pub workloads: Vec<Workload>,
    /// Absent if nothing runs, or the cards' metrics are missing.
    pub cards: Option<CardCounts>,
}

#[derive(Serialize)]
pub struct Workload {
    namespace: String,
    workload: String,
    containers: Vec<Advice>,
    /// Only those that would change.
    annotations: BTreeMap<&'static str, String>,
}

#[derive(Serialize)]
pub struct Advice {
    #[serde(skip)]
    pub subject: Subject,
    pub container: String,
    #[serde(flatten)]
    pub record: Record,
    pub advised: Allotment,
    pub reason: Reason,
}

#[derive(Serialize)]
pub struct CardCounts {
    pub in_use: usize,
    pub packed_as_they_are: usize,
    pub packed_as_advised: usize,
    pub saved: i64,
}

impl Workload {
    /// `containers` are those of one workload, and at least one.
    pub fn new(containers: Vec<Advice>) -> Self {
        // An annotation is replaced as a whole, so it names the containers that stay as they are too.
        let annotation = |spell: fn(&Allotment) -> Option<String>| {
            let part = |it: &Advice| Some(format!("{}={}", it.container, spell(&it.advised)?));
            let is_new = containers.iter().any(|it| spell(&it.advised) != spell(&it.record.share));
            is_new.then(|| Vec::from_iter(containers.iter().filter_map(part)).join(","))
        };
        let annotations = [
            (
                "aliquot.dev/memory",
                annotation(|it| it.memory.map(|size| Bytes::from_mib(size.mib()).to_string())),
            ),
            ("aliquot.dev/cores", annotation(|it| it.cores.map(|cores| format!("{cores}%")))),
        ];
        let Subject { namespace, workload, .. } = containers[0].subject.clone();
        let annotations = annotations.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        Self { namespace, workload, containers, annotations }
    }

    fn title(&self) -> String {
        format!("{}/{}", self.namespace, self.workload)
    }

    fn row(&self, Advice { container, record, advised, reason, .. }: &Advice) -> [String; 9] {
        let size = |size: Option<Bytes>| size.map_or("-".into(), output::size);
        let percent = |percent: Option<f64>| {
            percent.map_or("-".into(), |it| format!("{}%", (it * 10.0).round() / 10.0))
        };
        [
            self.title(),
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
}

impl Report {
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let heading =
            ["WORKLOAD", "CONTAINER", "MEMORY", "PEAK", "ADVISED", "CORES", "BUSIEST", "ADVISED", "WHY"];
        let rows = self.workloads.iter().flat_map(|it| it.containers.iter().map(|advice| it.row(advice)));
        let rows = Vec::from_iter([heading.map(String::from)].into_iter().chain(rows));
        let widths = Vec::from_iter(
            (0..heading.len()).map(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0)),
        );
        for row in &rows {
            let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  "));
            writeln!(out, "{}", String::from_iter(cells).trim_end())?;
        }
        for workload in self.workloads.iter().filter(|workload| !workload.annotations.is_empty()) {
            writeln!(out, "\n# {}", workload.title())?;
            workload
                .annotations
                .iter()
                .rev()
                .try_for_each(|(key, value)| writeln!(out, "{key}: {value:?}"))?;
        }

        let Some(CardCounts { in_use, packed_as_they_are, packed_as_advised, saved }) = self.cards else {
            return writeln!(
                out,
                "\nCards are not counted: no running container is on a card that has metrics."
            );
        };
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
}
