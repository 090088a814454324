//! `aliquot load`: replays a model's recorded calls, as a stand-in for a trainer or a server.

use std::io::{ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use aliquot_simulator::trace::{MAX_BYTES, NAMES, Trace};
use anyhow::{Context, Result, bail};
use serde::Serialize;

use crate::commands::run;
use crate::worker::{self, Figures, Plan, Requests};

#[derive(clap::Args)]
pub struct Options {
    #[arg(value_name = "NAME|FILE", help = format!("A CSV file, or one of {}", NAMES.join(", ")))]
    trace: PathBuf,

    /// Be a server: run one step for each request, of which this many a second arrive at random
    #[arg(long, value_name = "N", value_parser = rate, allow_negative_numbers = true)]
    rate: Option<f64>,

    /// Makes the requests arrive at the same times in each run [default: random]
    #[arg(long, value_name = "N", requires = "rate")]
    seed: Option<u64>,

    /// Stop after this long, and print the total [default: run until killed]
    #[arg(long, value_name = "S", value_parser = length, allow_negative_numbers = true)]
    seconds: Option<Duration>,

    /// Run for this many seconds more at the start, which the total leaves out
    #[arg(long, value_name = "S", value_parser = seconds, allow_negative_numbers = true, default_value = "0")]
    warm_up: Duration,

    /// Print JSON, one object on each line
    #[arg(long)]
    json: bool,

    /// Use a simulated 16Gi card that all your runs share, or the simulated machine in DIR
    #[arg(long, value_name = "DIR", require_equals = true)]
    simulate: Option<Option<PathBuf>>,
}

#[derive(Serialize)]
struct Line {
    total: bool,
    #[serde(flatten)]
    figures: Figures,
}

fn rate(text: &str) -> Result<f64> {
    match text.parse() {
        Ok(rate @ 0.001..=1e6) => Ok(rate),
        _ => bail!("write the requests in a second, from 0.001 to 1000000"),
    }
}

fn seconds(text: &str) -> Result<Duration> {
    match text.parse() {
        Ok(seconds @ 0.0..=1e9) => Ok(Duration::from_secs_f64(seconds)),
        _ => bail!("write a number of seconds, such as 10 or 0.5"),
    }
}

fn length(text: &str) -> Result<Duration> {
    Some(seconds(text)?).filter(|length| !length.is_zero()).context("it must be more than 0")
}

pub fn run(options: Options) -> Result<()> {
    // First, because a pipe can be read only once.
    run::restart_on_simulator(options.simulate.clone())?;
    let trace = find(&options.trace)?;
    let seed = options.seed.unwrap_or_else(|| fastrand::u64(..));
    let requests = options.rate.map(|per_second| Requests { per_second, seed });
    let plan = Plan { requests, settling: options.warm_up, measuring: options.seconds };
    let print = |total, figures| {
        let line = Line { total, figures };
        let text = if options.json { serde_json::to_string(&line)? } else { describe(&line) };
        Ok(writeln!(std::io::stdout(), "{text}")?)
    };
    print(true, worker::replay_here(&trace, plan, |figures| print(false, figures))?)
}

fn find(name: &Path) -> Result<Trace> {
    if let Some(trace) = name.to_str().and_then(Trace::built_in) {
        return Ok(trace);
    }
    // One byte past the limit is enough to refuse it, even if it never ends.
    let mut bytes = Vec::new();
    match std::fs::File::open(name).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)) {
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
