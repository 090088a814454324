//! Reads a trace line by line. It keeps only each process's totals, so a large trace needs little memory.
//!
//! A trace is untrusted input. Damaged lines are counted and skipped, and a file that is no trace is refused with the
//! cause.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::Path;

use aliquot_share::limiter::{Event, MAX_TRACE_BYTES, TraceLine};
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::totals::Totals;
use crate::output::{counted, printable};

/// A longer line counts as damaged. The limiter's longest line lists the PIDs on a card, and is far shorter.
const MAX_LINE_BYTES: u64 = 64 << 10;
/// The number of processes is bounded, because the totals of one take much more memory than the line that names it.
const MAX_PROCESSES: usize = 10_000;
/// Once damaged lines outnumber events by this many, the file is refused and the rest is not parsed.
const MAX_EXCESS_DAMAGE: usize = 10_000;
/// Text from a trace is cut to this length. The longest real text is a card's UUID, which has 40 characters.
const MAX_TEXT_CHARS: usize = 64;
/// A trace of this size counts as full. The limiter drops a whole batch of lines that would not fit, so a full trace
/// is a little under the limit.
const FULL_FROM: u64 = MAX_TRACE_BYTES - MAX_LINE_BYTES;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const WHY_NO_TRACE: &str =
    "A process writes a trace only if its tenant has a cores share or a priority, and it launches a kernel";

/// Holds one file, and the totals for each pair of a PID and a card in it.
pub struct Trace {
    pub source: Source,
    pub processes: BTreeMap<(u32, String), Totals>,
}

/// Counts how a file's lines were read.
#[derive(Debug, Default, Serialize)]
pub struct Source {
    pub name: String,
    pub events: usize,
    /// The lines that are well formed, but hold an event that this version does not know.
    pub unknown_lines: usize,
    pub damaged_lines: usize,
    /// Whether the limiter stopped writing because of the size limit.
    pub is_full: bool,
}

/// Has the fields that every line has, in any version of the format.
#[derive(Deserialize)]
#[expect(dead_code, reason = "it only matters that the fields are there")]
struct AnyEvent {
    pid: u32,
    card: String,
    at: u64,
    event: String,
}

/// Reads the trace in a file, or on standard input if the path is `-`.
pub fn from_path(path: &Path) -> Result<Trace> {
    if path == "-" {
        return from_reader("standard input", io::stdin().lock());
    }
    let name = printable(&path.to_string_lossy());
    let file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => bail!("{name} does not exist. {WHY_NO_TRACE}"),
        opened => opened.with_context(|| format!("cannot read {name}"))?,
    };
    check_size(&name, file.metadata()?.len())?;
    from_reader(&name, BufReader::new(file))
}

fn check_size(name: &str, bytes: u64) -> Result<()> {
    let limit = MAX_TRACE_BYTES >> 20;
    ensure!(bytes <= MAX_TRACE_BYTES, "{name} is larger than {limit} MiB, which no trace is");
    Ok(())
}

/// Reads a trace from a stream. Messages refer to it as `name`.
pub fn from_reader(name: &str, reader: impl BufRead) -> Result<Trace> {
    let failure = || format!("cannot read {name}");
    // One byte past the limit is enough to refuse a stream, even if it never ends.
    let mut reader = reader.take(MAX_TRACE_BYTES + 1);
    match reader.fill_buf().with_context(failure)? {
        [0x1f, 0x8b, ..] | [b'P', b'K', 3, 4, ..] => bail!("{name} is compressed: unpack it first"),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => bail!("{name} is in UTF-16: save it as UTF-8"),
        _ => {}
    }
    let source = Source { name: name.into(), ..Source::default() };
    let (mut trace, mut line) = (Trace { source, processes: BTreeMap::new() }, Vec::new());
    while reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).with_context(failure)? > 0 {
        if line.len() as u64 == MAX_LINE_BYTES && !line.ends_with(b"\n") {
            reader.skip_until(b'\n').with_context(failure)?;
        }
        // A byte order mark may start any line, because the file may be several files joined together.
        trace.add(line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&line).trim_ascii())?;
        line.clear();
    }
    let bytes = MAX_TRACE_BYTES + 1 - reader.limit();
    check_size(name, bytes)?;
    trace.source.is_full = bytes >= FULL_FROM;

    match trace.source {
        Source { events: 1.., .. } => Ok(trace),
        Source { unknown_lines: lines @ 1.., .. } => {
            bail!("{name} has only unknown events, in {}: try a newer aliquot", counted(lines, "line"))
        }
        Source { damaged_lines: 1.., .. } => {
            bail!("{name} is not a trace: no line of it is JSON with a pid, a card, a time and an event")
        }
        _ => bail!("{name} is empty. {WHY_NO_TRACE}"),
    }
}

impl Trace {
    fn add(&mut self, line: &[u8]) -> Result<()> {
        if line.is_empty() {
            return Ok(());
        }
        let Ok(TraceLine { pid, card, at, mut event }) = serde_json::from_slice(line) else {
            match serde_json::from_slice::<AnyEvent>(line) {
                Ok(_) => self.source.unknown_lines += 1,
                Err(_) => self.source.damaged_lines += 1,
            }
            let Source { name, events, damaged_lines, .. } = &self.source;
            ensure!(
                *damaged_lines <= events + MAX_EXCESS_DAMAGE,
                "{name} is not a trace: {damaged_lines} of its first lines are not events"
            );
            return Ok(());
        };
        if let Event::Limits { version, .. } = &mut event {
            *version = short_ascii(version);
        }
        self.source.events += 1;
        self.processes.entry((pid, short_ascii(&card))).or_default().add(at, event);
        ensure!(
            self.processes.len() <= MAX_PROCESSES,
            "{} has more than {MAX_PROCESSES} processes: pick some with grep",
            self.source.name
        );
        Ok(())
    }
}

/// Shortens text, and replaces all but printable ASCII. Real UUIDs and versions need nothing else, and other
/// characters could move the cursor or reverse the direction of the text.
fn short_ascii(text: &str) -> String {
    text.chars().take(MAX_TEXT_CHARS).map(|c| if matches!(c, ' '..='~') { c } else { '?' }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::trace::fixtures::*;

    fn error_of(reader: impl BufRead) -> String {
        from_reader("it", reader).err().expect("it is refused").to_string()
    }

    #[test]
    fn crlf_a_byte_order_mark_and_blank_lines_change_nothing() {
        let text = steady(|_| {});
        let saved = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
        let json = |text| serde_json::to_value(summarise(text)).unwrap();
        assert_eq!(json(&saved), json(&text));
    }

    #[test]
    fn unknown_events_and_damaged_lines_are_skipped_and_counted() {
        let newer = r#"{"pid":7,"card":"GPU-1","at":5,"event":"preempt"}"#;
        let long = "x".repeat(3 * MAX_LINE_BYTES as usize);
        let good = limits(0, Some(30.0));
        let text = format!("{good}{newer}\n{long}\n{good}{}", &good[..40]);
        let source = from_reader("it", text.as_bytes()).unwrap().source;
        assert_eq!((source.events, source.unknown_lines, source.damaged_lines), (2, 1, 2));
    }

    #[test]
    fn a_file_that_is_not_a_trace_is_refused_with_the_cause() {
        for (bytes, cause) in [
            (&b""[..], "cores share or a priority"),
            (b"\xef\xbb\xbf\r\n", "is empty"),
            (b"call,host_us\nkernel,3\n", "not a trace"),
            (&b"{}\n".repeat(2 * MAX_EXCESS_DAMAGE), "10001 of its first lines"),
            (br#"{"event":"login"}"#, "not a trace"),
            (br#"{"pid":7,"card":"GPU-1","at":5,"event":"preempt"}"#, "newer aliquot"),
            (b"\x1f\x8b\x08", "compressed"),
            (b"\xff\xfe{\0", "UTF-16"),
        ] {
            assert!(error_of(bytes).contains(cause), "{}", error_of(bytes));
        }
    }

    #[test]
    fn a_file_or_a_stream_over_the_limit_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(MAX_TRACE_BYTES + 1).unwrap();
        assert!(from_path(file.path()).err().unwrap().to_string().contains("larger than 256 MiB"));
        assert!(error_of(BufReader::new(io::repeat(b'x'))).contains("larger than 256 MiB"));
    }

    #[test]
    fn a_trace_with_too_many_processes_is_refused() {
        let line = limits(0, None);
        let text = String::from_iter((0..=MAX_PROCESSES).map(|pid| line.replace(":7,", &format!(":{pid},"))));
        assert!(error_of(text.as_bytes()).contains("more than 10000 processes"));
    }
}
