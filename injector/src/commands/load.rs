//! `aliquot load` keeps a card busy by replaying a model's recorded CUDA calls, as a stand-in for a trainer or a
//! server.
//!
//! It is a plain CUDA program that knows nothing of shares. This module parses the flags and prints the figures, and
//! `worker::replay` does the work.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use aliquot_simulator::trace::{MAX_BYTES, NAMES, Trace};
use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use crate::host::simulation;
use crate::worker::{self, Arrivals, Figures, Plan};

#[derive(clap::Args)]
#[command(override_usage = "aliquot load [OPTIONS] <NAME|FILE>")]
pub struct Options {
    #[arg(value_name = "NAME|FILE", required_unless_present = "simulate")]
    #[arg(help = format!("The trace to replay: a CSV file, or one of {}", NAMES.join(", ")))]
    trace: Option<PathBuf>,

    /// Act as a server that gets N requests a second, at random times, and runs one step for each
    #[arg(long, value_name = "N", value_parser = parse_rate, allow_negative_numbers = true)]
    rate: Option<f64>,

    /// Seed the requests' arrival times, so that each run has the same ones [default: random]
    #[arg(long, value_name = "N", requires = "rate")]
    seed: Option<u64>,

    /// Stop after this many seconds, and print the total [default: run until killed]
    #[arg(long, value_name = "S", value_parser = parse_positive_seconds, allow_negative_numbers = true)]
    seconds: Option<Duration>,

    /// First run for this many seconds, which the total leaves out
    #[arg(long, value_name = "S", value_parser = parse_seconds, allow_negative_numbers = true, default_value = "0")]
    warm_up: Duration,

    /// Print JSON, one object on each line
    #[arg(long)]
    json: bool,

    /// Use a simulated 16Gi card that all your runs share, or the simulated machine in DIR
    #[arg(long, value_name = "DIR")]
    simulate: Option<Option<PathBuf>>,
}

/// Holds one line of output. Its fields are those of the JSON.
#[derive(Serialize)]
struct Line {
    /// Whether the figures are for the whole measurement, and not only for the last second.
    total: bool,
    #[serde(flatten)]
    figures: Figures,
}

pub fn run(options: Options) -> Result<()> {
    let (trace_name, simulate) = match (options.trace, options.simulate) {
        (Some(name), simulate) => (name, simulate),
        // In `load --simulate matmul`, the parser has taken the trace's name for the machine's folder.
        (None, Some(Some(word))) if !simulation::is_machine(&word) => (word, Some(None)),
        (None, _) => bail!("name the trace to replay: a CSV file, or one of {}", NAMES.join(", ")),
    };
    // The restart comes before the trace is read, because the trace may be a pipe, which can be read only once.
    if let Some(machine) = simulate {
        simulation::restart_with_simulated_driver(machine)?;
    }
    let trace = read_trace(&trace_name)?;

    let seed = options.seed.unwrap_or_else(|| fastrand::u64(..));
    let arrivals = options.rate.map(|per_second| Arrivals { per_second, seed });
    let plan = Plan { arrivals, warm_up: options.warm_up, measuring: options.seconds };
    let print = |line: Line| {
        let text = if options.json { serde_json::to_string(&line)? } else { describe(&line) };
        Ok(writeln!(io::stdout(), "{text}")?)
    };
    let figures =
        worker::replay_in_this_process(&trace, plan, |figures| print(Line { total: false, figures }))?;
    print(Line { total: true, figures })
}

fn parse_rate(text: &str) -> Result<f64> {
    match text.parse() {
        Ok(rate @ 0.001..=1e6) => Ok(rate),
        _ => bail!("write the number of requests in a second, from 0.001 to 1000000"),
    }
}

fn parse_seconds(text: &str) -> Result<Duration> {
    match text.parse() {
        Ok(seconds @ 0.0..=1e9) => Ok(Duration::from_secs_f64(seconds)),
        _ => bail!("write a number of seconds, such as 10 or 0.5"),
    }
}

fn parse_positive_seconds(text: &str) -> Result<Duration> {
    let duration = parse_seconds(text)?;
    ensure!(!duration.is_zero(), "it must be more than 0");
    Ok(duration)
}

/// Returns the built-in trace called `name`, or else the trace in the file of that name.
fn read_trace(name: &Path) -> Result<Trace> {
    if let Some(trace) = name.to_str().and_then(Trace::built_in) {
        return Ok(trace);
    }
    // One byte past the limit is enough for the parser to refuse the file, even if the file never ends.
    let mut bytes = Vec::new();
    match File::open(name).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!("{name:?} is neither a file nor one of {}", NAMES.join(", "))
        }
        read => read.with_context(|| format!("cannot read {}", name.display()))?,
    };
    Trace::parse(&String::from_utf8_lossy(&bytes))
        .with_context(|| format!("{} is not a trace", name.display()))
}

fn describe(Line { total, figures }: &Line) -> String {
    let Figures { seconds, steps_per_second, card_percent, .. } = figures;
    let mut text = if *total { format!("In {seconds:.1} s: ") } else { String::new() };
    text += &format!("{steps_per_second:.2} steps/s, {card_percent:.1}% of the card");
    for (name, time) in
        [("p50", figures.p50_ms), ("p99", figures.p99_ms), ("p99 with the queue", figures.p99_with_queue_ms)]
    {
        text.extend(time.map(|milliseconds| format!(", {name} {milliseconds:.2} ms")));
    }
    text
}
