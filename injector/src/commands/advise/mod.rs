//! `aliquot advise`: the shares that would fit, from what Prometheus has seen.

mod fit;
mod history;
mod packing;
mod prometheus;
mod report;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use fit::Rules;
use history::{History, Subject};
use prometheus::Prometheus;
use report::{Advice, CardCounts, Report, Workload};

use crate::output;

const DAY: f64 = 86_400.0;

#[derive(clap::Args)]
pub struct Options {
    /// The server that scrapes aliquot's agents
    #[arg(long, value_name = "URL")]
    prometheus: String,

    /// A file with a bearer token for that server
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// How far to look back
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = seconds)]
    since: u64,

    /// The least history on which to shrink a share
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = seconds)]
    min_history: u64,

    /// Percent to add to what was used
    #[arg(long, value_name = "PERCENT", default_value = "20", value_parser = headroom, allow_hyphen_values = true)]
    headroom: f64,

    /// Advise only the workloads of this namespace
    #[arg(long, short)]
    namespace: Option<String>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// From "90m", "1.5 days" or "1d12h".
fn seconds(text: &str) -> Result<u64> {
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let (lower, mut total) = (text.to_lowercase().replace(' ', ""), 0.0);
    let mut rest = lower.as_str();
    while !rest.is_empty() {
        let (number, tail) = rest.split_at(rest.find(|c| !is_numeric(c)).unwrap_or(rest.len()));
        let (unit, tail) = tail.split_at(tail.find(is_numeric).unwrap_or(tail.len()));
        let scale = match unit {
            "s" | "sec" | "second" | "seconds" => 1.0,
            "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
            "h" | "hr" | "hour" | "hours" => 3600.0,
            "d" | "day" | "days" => DAY,
            "w" | "week" | "weeks" => 7.0 * DAY,
            _ => f64::NAN,
        };
        (total, rest) = (total + number.parse().unwrap_or(f64::NAN) * scale, tail);
    }
    ensure!(
        (1.0..=366.0 * DAY).contains(&total),
        "write a time from a second to a year, such as \"90m\", \"12h\" or \"7d\""
    );
    Ok(total as u64)
}

fn headroom(text: &str) -> Result<f64> {
    match text.trim().trim_end_matches('%').trim_end().parse::<f64>() {
        Ok(number) if number > 0.0 && number < 1.0 && !text.contains('%') => {
            bail!(
                "it could be a fraction or a percentage; write \"{}\" or \"{number}%\"",
                (number * 100.0).round()
            )
        }
        Ok(percent @ 0.0..=1000.0) => Ok(percent / 100.0),
        _ => bail!("write a percentage from 0 to 1000, such as \"20\""),
    }
}

pub fn run(options: Options) -> Result<()> {
    let (since, least) = (output::span(options.since as f64), output::span(options.min_history as f64));
    ensure!(
        options.since > options.min_history,
        "--since ({since}) must be longer than --min-history ({least})"
    );
    let read = |path: &PathBuf| {
        std::fs::read_to_string(path).with_context(|| format!("cannot read the token in {}", path.display()))
    };
    let token = options.token_file.as_ref().map(read).transpose()?;
    let server = Prometheus::at(&options.prometheus, token.map(|token| token.trim().to_owned()))?;

    let (history, shown) = (History::read(&server, options.since)?, &server.shown);
    ensure!(
        !history.records.is_empty(),
        "Prometheus at {shown} has no aliquot_container_* series in the last {since}; check that it scrapes aliquot's agents, and that some pod has a share"
    );
    let namespace = options.namespace.as_deref().map(str::trim);
    let is_chosen = |subject: &Subject| namespace.is_none_or(|namespace| subject.namespace == namespace);
    let seen = history
        .records
        .iter()
        .filter(|(subject, _)| is_chosen(subject))
        .map(|(_, record)| record.seconds_seen);
    let Some(longest) = seen.reduce(f64::max) else {
        let known =
            Vec::from_iter(BTreeSet::from_iter(history.records.keys().map(|subject| &*subject.namespace)));
        bail!(
            "no workload in the namespace {:?} has a share; some in {} do",
            namespace.unwrap_or_default(),
            known.join(", ")
        );
    };
    ensure!(
        longest >= options.min_history as f64,
        "the history is too short: Prometheus has {} and advice needs {least}; wait, or lower --min-history. With this --since it counts in steps of {}",
        output::span(longest),
        output::span(history::step(options.since) as f64)
    );

    let largest_card = history.cards.values().map(|card| card.usable).max();
    let rules = Rules { headroom: options.headroom, least_seconds: options.min_history as f64, largest_card };
    let report = report(&history, rules, is_chosen);
    let mut out = io::stdout().lock();
    Ok(if options.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)
    } else {
        report.write(&mut out)
    }?)
}

fn report(history: &History, rules: Rules, is_chosen: impl Fn(&Subject) -> bool) -> Report {
    let (mut workloads, mut shares) = (BTreeMap::<_, Vec<Advice>>::new(), BTreeMap::new());
    for (subject, record) in history.records.iter().filter(|(subject, _)| is_chosen(subject)) {
        let own_cards = history
            .seats
            .iter()
            .filter(|seat| seat.subject == *subject)
            .filter_map(|seat| history.cards.get(&seat.card));
        let largest_card = own_cards.map(|card| card.usable).max().or(rules.largest_card);
        let (advised, reason) = fit::advise(record, Rules { largest_card, ..rules });
        shares.insert(subject, advised);
        let advice = Advice {
            subject: subject.clone(),
            container: subject.container.clone(),
            record: record.clone(),
            advised,
            reason,
        };
        workloads.entry((&subject.namespace, &subject.workload)).or_default().push(advice);
    }

    let present =
        |subject: &Subject| history.records.get(subject).map(|record| record.share).unwrap_or_default();
    let occupied =
        history.seats.iter().map(|seat| &seat.card).filter(|card| history.cards.contains_key(*card));
    let in_use = BTreeSet::from_iter(occupied).len();
    let packed_as_advised =
        packing::cards_needed(history, |it| shares.get(it).copied().unwrap_or_else(|| present(it)));
    let cards = CardCounts {
        in_use,
        packed_as_they_are: packing::cards_needed(history, present),
        packed_as_advised,
        saved: in_use as i64 - packed_as_advised as i64,
    };
    Report {
        workloads: workloads.into_values().map(Workload::new).collect(),
        cards: (in_use > 0).then_some(cards),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_percentages_are_read_as_typed() {
        assert_eq!(["90m", "1.5 Hours", "1h30m"].map(|text| seconds(text).ok()), [Some(5400); 3]);
        assert!(
            ["", "7", "-1d", "0s", "1 month", "1d] or up", "1.2.3h"]
                .iter()
                .all(|text| seconds(text).is_err())
        );
        assert_eq!(
            ["25", " 25 %", "0.25", "-5", "nan"].map(|text| headroom(text).ok()),
            [Some(0.25), Some(0.25), None, None, None]
        );
    }
}
