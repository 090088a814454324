//! Writes the summary as text: for each process, a table of its figures, a plot, and the diagnosis.

use std::io::{self, Write};

use aliquot_share::limiter::Reason;

use super::bars;
use super::figures::{Limits, Nvml, Process, Sharing, Timings, Waits};
use super::read::Source;
use super::summary::Summary;
use crate::output::{self, counted};

/// Only this many changes of a process's limits are listed.
const MAX_LIMITS: usize = 8;

/// Writes a line for each file, and then a section for each process.
pub fn write(summary: &Summary, out: &mut impl Write) -> io::Result<()> {
    for source in &summary.files {
        writeln!(out, "{}", describe_source(source))?;
    }
    summary.processes.iter().try_for_each(|process| write_process(process, out))
}

fn describe_source(source: &Source) -> String {
    let mut text = format!("{}: {}", source.name, counted(source.events, "event"));
    for (lines, kind) in [(source.unknown_lines, "unknown event"), (source.damaged_lines, "damaged line")] {
        text.extend((lines > 0).then(|| format!(", {} skipped", counted(lines, kind))));
    }
    text + if source.is_full { ". It reached the size limit, so later events are missing." } else { "" }
}

fn write_process(process: &Process, out: &mut impl Write) -> io::Result<()> {
    let asked = process.asked_percent.map_or("no share".into(), |asked| format!("{asked:.1}% asked for"));
    let charged = format!("{} of the card, against {asked}", percent(process.charged_percent));
    let rate = process.launches_per_second.map(|rate| format!("{rate:.1} a second"));
    let kernels = process.timings.most_expensive.iter().map(|kernel| {
        let (estimate, timings) = (time(kernel.estimate_us), counted(kernel.timings, "timing"));
        format!("{} at {estimate}, from {timings}, {} clean", kernel.code, kernel.clean)
    });
    let waits = Vec::from_iter(process.waits.iter().map(describe_waits));
    let rows = [
        ("Version", Vec::from_iter(process.version.clone())),
        ("Limits", describe_limits(&process.limits)),
        ("Time", vec![describe_time(process)]),
        ("Charged", Vec::from_iter(process.charged_percent.map(|_| charged))),
        ("Launches", Vec::from_iter(rate)),
        ("Waited", if waits.is_empty() { vec!["never".into()] } else { waits }),
        ("Timings", describe_timings(&process.timings)),
        ("Longest", kernels.collect()),
        ("NVML", describe_nvml(&process.nvml)),
        ("Sharing", describe_sharing(&process.sharing)),
    ];
    writeln!(out, "\n{}", process.title())?;
    // The empty first cell indents the table. A row of several lines has its name only on the first.
    let mut table = Vec::new();
    for (name, lines) in &rows {
        table.extend(
            lines.iter().enumerate().map(|(index, line)| ["", if index == 0 { name } else { "" }, line]),
        );
    }
    output::write_table(&mut *out, table)?;
    writeln!(out)?;
    if process.covered_seconds > 0.0 {
        bars::lines(process).iter().try_for_each(|line| writeln!(out, "  {line}"))?;
        writeln!(out)?;
    }
    if process.findings.is_empty() {
        writeln!(out, "  Nothing stands out.")?;
    }
    process.findings.iter().try_for_each(|finding| writeln!(out, "  {}", finding.text))
}

fn percent(percent: Option<f64>) -> String {
    percent.map_or("an unknown part".into(), |percent| format!("{percent:.1}%"))
}

fn time(microseconds: f64) -> String {
    match microseconds.abs() {
        ..1e3 => format!("{microseconds:.1} µs"),
        ..1e6 => format!("{:.2} ms", microseconds / 1e3),
        _ => format!("{:.2} s", microseconds / 1e6),
    }
}

fn describe_limits(limits: &[Limits]) -> Vec<String> {
    let describe = |(index, Limits { from_seconds, cores, qos }): (usize, &Limits)| {
        let mut text = output::time_share(cores.map(|cores| format!("{cores:.1}%")), *qos);
        text.extend((index > 0).then(|| format!(", from {from_seconds:.1} s")));
        text
    };
    let mut lines = Vec::from_iter(limits.iter().enumerate().take(MAX_LIMITS).map(describe));
    match limits.len() {
        0 => lines.push("not in this part of the trace".into()),
        1..=MAX_LIMITS => {}
        count => lines.push(format!("and {}", counted(count - MAX_LIMITS, "more change"))),
    }
    lines
}

fn describe_time(process: &Process) -> String {
    let mut text = format!("{:.1} s covered, of {:.1} s", process.covered_seconds, process.seconds);
    if process.start_seconds > 0.0 {
        text += &format!(", starting {:.1} s after the card's first event", process.start_seconds);
    }
    text
}

fn describe_waits(waits: &Waits) -> String {
    let cause = match waits.reason {
        Reason::Tokens => "for tokens",
        Reason::Turn => "for its turn",
        Reason::Floor => "for a neighbour's floor",
        Reason::Quiet => "for a quiet window",
        Reason::Priority => "for a higher priority",
        Reason::Queue => "for its own queue",
        Reason::Estimate => "for a first estimate",
    };
    let (length, count) = (time(waits.seconds * 1e6), counted(waits.count, "wait"));
    format!("{length} {cause}, {} of the time, in {count}", percent(waits.percent))
}

fn describe_timings(timings: &Timings) -> Vec<String> {
    let Some(correction) = timings.mean_correction_us else { return vec!["none".into()] };
    let (kernels, clean) = (counted(timings.kernels, "kernel"), percent(timings.clean_percent));
    let mut corrections = format!("mean correction {}", time(correction));
    if let Some((all, net)) = timings.absolute_correction_percent.zip(timings.net_correction_percent) {
        corrections += &format!(": {all:.1}% of the cost, {net:+.1}% net");
    }
    vec![format!("{} of {kernels}, {clean} clean", timings.count), corrections]
}

fn describe_nvml(nvml: &Nvml) -> Vec<String> {
    let busy =
        nvml.utilisation_percent.map_or("no utilisation".into(), |busy| format!("card {busy:.1}% busy"));
    let readings = match nvml.has_samples {
        Some(true) => format!("{} with samples", counted(nvml.readings, "reading")),
        Some(false) => format!("{} without samples", counted(nvml.readings, "reading")),
        None => "not read by this process".into(),
    };
    let unmanaged = match nvml.most_unmanaged {
        0 => "no unmanaged process".into(),
        most => format!("up to {most} unmanaged, for {} of the time", percent(nvml.unmanaged_percent)),
    };
    let mut lines = vec![format!("{busy}, {readings}"), unmanaged];
    lines.extend(nvml.correction_us.map(|correction| format!("correction {correction:+.2} µs a launch")));
    lines
}

fn describe_sharing(sharing: &Sharing) -> Vec<String> {
    let Some(shortfall) = sharing.shortfall_percent else { return Vec::new() };
    let neighbours = match sharing.most_neighbours {
        0 => "no neighbour".into(),
        most => format!("up to {}", counted(most, "neighbour")),
    };
    vec![
        format!("{neighbours} on the board, greedy for {} of the time", percent(sharing.greedy_percent)),
        format!("shortfall {shortfall:.1}%, neighbours' {}", percent(sharing.others_shortfall_percent)),
    ]
}
