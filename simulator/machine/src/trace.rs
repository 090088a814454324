//! Parses traces, which are recordings of the calls that real models made to a card.
//!
//! `aliquot load` replays them through a driver, and the limiter's tests replay them in simulated time.
//! `simulator/traces/README.md` describes the format and the built-in traces.

use csv::{ReaderBuilder, StringRecord, Trim};

use crate::clock::Nanos;

/// [`Trace::built_in`] accepts these names.
pub const NAMES: [&str; 5] = ["gpt_train", "bert_varied", "llm_eager", "llm_graph", "matmul"];
/// A trace may be this large, which is enough for about two million calls.
pub const MAX_BYTES: usize = 64 << 20;

/// These are the built-in traces, in the order of [`NAMES`].
const TEXTS: [&str; 5] = [
    include_str!("../../traces/gpt_train.csv"),
    include_str!("../../traces/bert_varied.csv"),
    include_str!("../../traces/llm_eager.csv"),
    include_str!("../../traces/llm_graph.csv"),
    include_str!("../../traces/matmul.csv"),
];
const COLUMNS: [&str; 6] = ["call", "host_us", "kernel", "blocks", "threads", "card_us"];
/// A time in a trace is at most a minute, so that the sum of all the times in the largest trace fits in [`Nanos`].
const MAX_MICROSECONDS: f64 = 60e6;
/// CUDA allows this many blocks in one dimension of a grid.
const MAX_BLOCKS: u32 = i32::MAX as u32;
/// CUDA allows this many threads in a block.
const MAX_THREADS: u32 = 1024;

/// Holds the calls that one thread made on one stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trace {
    /// The calls in order. At least one of them gives the card work.
    pub calls: Vec<Call>,
}

/// Describes one call to the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    /// The host's time since the previous call began, or since it returned if it was a blocking call.
    pub host: Nanos,
    /// The time for which the call keeps the card busy.
    pub card: Nanos,
    /// The kind of call.
    pub action: Action,
}

/// Says what a call asks the card to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Launches a kernel.
    Kernel {
        /// The kernel's number, which is the same for each launch of the same code.
        function: u32,
        /// The number of blocks in the grid.
        blocks: u32,
        /// The number of threads in each block.
        threads: u32,
    },
    /// Launches a graph.
    Graph,
    /// Queues a copy, without waiting for it.
    Copy,
    /// Queues a memset.
    Fill,
    /// Copies to the host, and blocks until the card is done.
    Read,
    /// Blocks until the card is done.
    Wait,
}

/// Says why a text is not a valid trace.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The text is longer than [`MAX_BYTES`].
    #[error("it is larger than {} MiB, which is the limit for a trace", MAX_BYTES >> 20)]
    TooLarge,
    /// The text has no rows, or only waits.
    #[error("it has no call that gives the card work")]
    NoWork,
    /// A line breaks the format.
    #[error("line {line}: {cause}")]
    Line {
        /// The line's number, counted from 1.
        line: usize,
        /// A description of what is wrong with the line.
        cause: String,
    },
}

impl Trace {
    /// Reads a trace from CSV.
    pub fn parse(text: &str) -> Result<Self, Error> {
        if text.len() > MAX_BYTES {
            return Err(Error::TooLarge);
        }
        let text = text.trim_start_matches('\u{feff}');
        let mut format = ReaderBuilder::new();
        format.has_headers(false).flexible(true).trim(Trim::All);
        let mut rows = format
            .from_reader(text.as_bytes())
            .into_records()
            .map(|row| row.expect("a string has no I/O errors or bad UTF-8, and rows may have any length"))
            .filter(|row| !row.as_slice().is_empty());
        let error_at = |row: &StringRecord, cause| Error::Line { line: line_of(row, text), cause };

        let header = rows.next().ok_or(Error::NoWork)?;
        if !header.iter().eq(COLUMNS) {
            return Err(error_at(&header, format!("the header must be {}", COLUMNS.join(","))));
        }
        let calls: Vec<_> = rows
            .map(|row| parse_call(&row).map_err(|cause| error_at(&row, cause)))
            .collect::<Result<_, _>>()?;
        if calls.iter().all(|call| call.action == Action::Wait) {
            return Err(Error::NoWork);
        }
        Ok(Self { calls })
    }

    /// Returns the built-in trace with this name, or `None` if the name is not in [`NAMES`].
    pub fn built_in(name: &str) -> Option<Self> {
        let text = TEXTS[NAMES.iter().position(|&known| known == name)?];
        Some(Self::parse(text).expect("a test parses every built-in trace"))
    }

    /// Splits the trace into the model's steps. A step ends with the waits that follow its work, or with the trace.
    pub fn steps(&self) -> impl Iterator<Item = &[Call]> {
        let mut has_work = false;
        self.calls.chunk_by(move |call, next| {
            has_work |= call.action != Action::Wait;
            !(has_work && call.action == Action::Wait && next.action != Action::Wait)
        })
    }
}

/// Returns the number of the line on which `row` starts.
fn line_of(row: &StringRecord, text: &str) -> usize {
    // The CSV reader records where it began to look for the row, which is before any empty lines.
    let from = row.position().map_or(0, |position| position.byte() as usize);
    let start = text.len() - text[from..].trim_start_matches(['\r', '\n']).len();
    1 + text[..start].matches('\n').count()
}

fn parse_call(row: &StringRecord) -> Result<Call, String> {
    if row.len() != COLUMNS.len() {
        return Err(format!("a row has {} fields, and this has {}", COLUMNS.len(), row.len()));
    }
    let action = match &row[0] {
        "kernel" => Action::Kernel {
            function: parse_count(row, 2, 0, u32::MAX)?,
            blocks: parse_count(row, 3, 1, MAX_BLOCKS)?,
            threads: parse_count(row, 4, 1, MAX_THREADS)?,
        },
        "graph" => Action::Graph,
        "copy" => Action::Copy,
        "fill" => Action::Fill,
        "read" => Action::Read,
        "wait" => Action::Wait,
        _ => return Err(bad_field(row, 0, "kernel, graph, copy, fill, read or wait")),
    };
    Ok(Call { host: parse_time(row, 1)?, card: parse_time(row, 5)?, action })
}

/// Parses a column that holds a whole number from `least` to `most`.
fn parse_count(row: &StringRecord, column: usize, least: u32, most: u32) -> Result<u32, String> {
    let number = row[column].parse().ok().filter(|number| (least..=most).contains(number));
    number.ok_or_else(|| bad_field(row, column, &format!("a whole number from {least} to {most}")))
}

/// Parses a column that holds microseconds.
fn parse_time(row: &StringRecord, column: usize) -> Result<Nanos, String> {
    match row[column].parse::<f64>() {
        Ok(microseconds @ 0.0..=MAX_MICROSECONDS) => Ok((microseconds * 1000.0).round() as Nanos),
        _ => Err(bad_field(row, column, &format!("a number of microseconds from 0 to {MAX_MICROSECONDS}"))),
    }
}

/// Returns the message for a column that does not hold what was `expected`.
fn bad_field(row: &StringRecord, column: usize, expected: &str) -> String {
    let found: String = row[column].chars().take(40).collect();
    format!("{} is {found:?}, and must be {expected}", COLUMNS[column])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(rows: &str) -> Result<Trace, Error> {
        Trace::parse(&format!("{}\n{rows}", COLUMNS.join(",")))
    }

    #[test]
    fn a_file_from_a_spreadsheet_reads_like_a_clean_one() {
        let text = "\u{feff}call, host_us,kernel,blocks,threads,card_us\r\n\r\n \
                    kernel , 470.9,7,94,128,\"2.6\"\r\n  \r\n,,,,,\r\nread,1e3,,,,0";
        let kernel = Action::Kernel { function: 7, blocks: 94, threads: 128 };
        assert_eq!(
            Trace::parse(text).unwrap().calls,
            [
                Call { host: 470_900, card: 2600, action: kernel },
                Call { host: 1_000_000, card: 0, action: Action::Read }
            ]
        );
    }

    #[test]
    fn an_error_names_the_line_and_the_cause() {
        for (rows, message) in [
            ("sleep,1,,,,1", "line 2: call is \"sleep\", and must be kernel, graph"),
            ("fill,1,,,,1\r\n\r\n\r\nfill,-1,,,,1", "line 5: host_us is \"-1\""),
            ("\n\nfill,1,,,,NaN", "line 4: card_us is \"NaN\""),
            ("fill,1,,,,1e30", "line 2: card_us is \"1e30\""),
            ("kernel,1,,1,1,1", "line 2: kernel is \"\""),
            ("kernel,1,0,0,1,1", "line 2: blocks is \"0\""),
            ("kernel,1,0,1,1025,1", "line 2: threads is \"1025\", and must be a whole number from 1 to 1024"),
            ("fill,1,,,,1\nkernel,1", "line 3: a row has 6 fields, and this has 2"),
            ("wait,1,,,,0", "it has no call that gives the card work"),
        ] {
            let error = parse(rows).unwrap_err().to_string();
            assert!(error.starts_with(message), "{rows:?} gave: {error}");
        }
        assert!(Trace::parse("\nfill,1,,,,1").unwrap_err().to_string().starts_with("line 2: the header"));
        assert_eq!(Trace::parse(""), Err(Error::NoWork));
        assert_eq!(Trace::parse(&" ".repeat(MAX_BYTES + 1)), Err(Error::TooLarge));
    }

    #[test]
    fn every_step_has_work() {
        let trace = parse("wait,0,,,,0\nfill,0,,,,1\nwait,0,,,,0\nwait,0,,,,0\ncopy,0,,,,1").unwrap();
        assert_eq!(trace.steps().map(<[Call]>::len).collect::<Vec<_>>(), [4, 1]);
    }

    #[test]
    fn built_in_traces_are_whole_steps() {
        let traces = NAMES.map(|name| Trace::built_in(name).unwrap());
        assert_eq!(traces.each_ref().map(|trace| trace.steps().count()), [1, 10, 2, 16, 12]);
        assert!(traces.iter().all(|trace| trace.calls.last().unwrap().action == Action::Wait));
        assert_eq!(Trace::built_in("resnet"), None);
    }
}
