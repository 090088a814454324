//! Version 1 of the activity record, the file in which a process tells its neighbours on a card about its work.
//!
//! Shims of the first release read nothing else, so all of it is still written. Newer fields follow it in the same
//! file: see `activity`. Only its owner writes a record, and readers trust none of it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::tuning::MAX_SILENCE;
use crate::model::Priority;
use crate::model::time::{MILLISECOND, Nanos};

const FORMAT: u64 = u64::from_le_bytes(*b"aliqnot1");
/// A record is this many words of heading, and then a ring of this many entries.
const HEADING_WORDS: usize = 8;
const ENTRIES: usize = 2048;
/// Short launches this close together share an entry.
const GRAIN: Nanos = MILLISECOND;

const IS_HIGH: u64 = 1;
const MAY_BURST: u64 = 2;
/// Marks an entry's second word as the end of a span, and not an amount of work.
const SPAN: u64 = 1 << 63;

/// The layout of the file, version 1.
#[repr(C)]
pub struct ActivityRecord {
    format: AtomicU64,
    flags: AtomicU64,
    pid_namespace: AtomicU64,
    driver_pid: AtomicU64,
    as_of: AtomicU64,
    busy_until: AtomicU64,
    /// Like `busy_until`, but counting only work within the share.
    entitled_until: AtomicU64,
    entries_written: AtomicU64,
    /// A ring buffer. Each entry has a start time, and then either an amount of work or the end of a long launch.
    entries: [[AtomicU64; 2]; ENTRIES],
}

/// Identifies the process that wrote a record.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Identity {
    /// Tells one PID namespace from another.
    pub pid_namespace: u64,
    /// The PID under which NVML lists the process there, or zero.
    pub driver_pid: u32,
}

impl Default for ActivityRecord {
    fn default() -> Self {
        // SAFETY: every field is an atomic integer, for which zero is valid.
        unsafe { std::mem::zeroed() }
    }
}

impl ActivityRecord {
    /// How many bytes at the start of a record are needed to read its [`Heading`].
    pub const HEADING_BYTES: usize = HEADING_WORDS * 8;

    /// Writes the process's identity and QoS, and the current time as a sign that it is alive.
    pub fn sign(&self, now: Nanos, identity: Identity, priority: Priority, may_burst: bool) {
        self.flags.store(
            u64::from(priority == Priority::High) * IS_HIGH + u64::from(may_burst) * MAY_BURST,
            Relaxed,
        );
        self.pid_namespace.store(identity.pid_namespace, Relaxed);
        self.driver_pid.store(identity.driver_pid.into(), Relaxed);
        self.as_of.store(now, Relaxed);
        self.format.store(FORMAT, Relaxed);
    }

    pub(super) fn announce(&self, now: Nanos, busy_until: Nanos, entitled_until: Nanos) {
        self.as_of.store(now, Relaxed);
        self.busy_until.store(busy_until, Relaxed);
        self.entitled_until.store(entitled_until, Relaxed);
    }

    pub(super) fn add_work(&self, now: Nanos, work: Nanos) {
        let [began, amount] = self.entry(self.entries_written.load(Relaxed).wrapping_sub(1));
        if now.wrapping_sub(began.load(Relaxed)) < GRAIN && amount.load(Relaxed) < SPAN {
            amount.store(amount.load(Relaxed).saturating_add(work), Relaxed);
        } else {
            self.push(now, work);
        }
    }

    /// Records the start of a launch that may be long. It counts as running until `close_span` gives its end.
    pub(super) fn open_span(&self, now: Nanos) -> u64 {
        self.push(now, u64::MAX)
    }

    pub(super) fn close_span(&self, span: u64, end: Nanos) {
        if self.entries_written.load(Relaxed).wrapping_sub(span) <= ENTRIES as u64 {
            self.entry(span)[1].store(end | SPAN, Relaxed);
        }
    }

    /// Returns the bytes that a reader of the file would get.
    pub fn to_bytes(&self) -> Vec<u8> {
        // SAFETY: the struct is `repr(C)` and consists of exactly this many atomic words.
        let words = unsafe { &*std::ptr::from_ref(self).cast::<[AtomicU64; HEADING_WORDS + 2 * ENTRIES]>() };
        words.iter().flat_map(|word| word.load(Relaxed).to_le_bytes()).collect()
    }

    pub(super) fn heading(&self, now: Nanos) -> Option<Heading> {
        #[rustfmt::skip]
        let words = [
            &self.format, &self.flags, &self.pid_namespace, &self.driver_pid,
            &self.as_of, &self.busy_until, &self.entitled_until, &self.entries_written,
        ];
        Heading::read(words.map(|word| word.load(Relaxed).to_le_bytes()).as_flattened(), now)
    }

    fn push(&self, began: Nanos, second: u64) -> u64 {
        let index = self.entries_written.load(Relaxed);
        self.entry(index)[1].store(second, Relaxed);
        self.entry(index)[0].store(began, Relaxed);
        self.entries_written.store(index.wrapping_add(1), Relaxed);
        index
    }

    fn entry(&self, index: u64) -> &[AtomicU64; 2] {
        &self.entries[index as usize % ENTRIES]
    }
}

/// Until when a process, or a group of processes, wants the card.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Demand {
    /// The end of the work that is within its share.
    pub entitled_until: Nanos,
    /// The end of the work of high priority, or `None` if no process has high priority.
    pub urgent_until: Option<Nanos>,
}

impl Demand {
    /// Returns the combined demand.
    pub fn and(self, other: Self) -> Self {
        Self {
            entitled_until: self.entitled_until.max(other.entitled_until),
            urgent_until: self.urgent_until.max(other.urgent_until),
        }
    }
}

/// The fixed fields at the start of a record, as a neighbour reads them.
#[derive(Clone, Copy, Debug)]
pub struct Heading {
    /// The process that wrote the record.
    pub identity: Identity,
    /// When it was last written.
    pub as_of: Nanos,
    /// Until when that process wants the card.
    pub demand: Demand,
    /// Whether that process may take time that others leave idle.
    pub may_burst: bool,
    pub(super) busy_until: Nanos,
    entries_written: u64,
}

pub(super) fn word(bytes: &[u8], index: usize) -> u64 {
    bytes.as_chunks().0.get(index).copied().map_or(0, u64::from_le_bytes)
}

impl Heading {
    /// Returns the heading of a process of which only the demand is known.
    pub(crate) fn with_demand(as_of: Nanos, demand: Demand) -> Self {
        let busy_until = demand.entitled_until.max(demand.urgent_until.unwrap_or(0));
        Self {
            identity: Identity::default(),
            as_of,
            demand,
            may_burst: false,
            busy_until,
            entries_written: 0,
        }
    }

    /// Parses the start of a record. Returns `None` if the bytes are not a record.
    ///
    /// Times are clamped, so that a process that has stopped holds nobody back for long.
    pub fn read(bytes: &[u8], now: Nanos) -> Option<Self> {
        let [format, flags, pid_namespace, driver_pid, as_of, busy_until, entitled_until, entries_written] =
            std::array::from_fn(|index| word(bytes, index));
        let clamp = |until: Nanos| until.min(as_of + MAX_SILENCE);
        (format == FORMAT && as_of <= now + MAX_SILENCE).then(|| Self {
            identity: Identity { pid_namespace, driver_pid: driver_pid as u32 },
            as_of,
            demand: Demand {
                entitled_until: clamp(entitled_until),
                urgent_until: (flags & IS_HIGH != 0).then(|| clamp(busy_until)),
            },
            may_burst: flags & MAY_BURST != 0,
            busy_until: clamp(busy_until),
            entries_written,
        })
    }
}

/// The recent work of one process, oldest first, as shims of the first release read it.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// When short launches were made, and their card time.
    pub(super) work: Vec<(Nanos, Nanos)>,
    /// When long launches were made, and when they ended.
    pub(super) spans: Vec<(Nanos, Nanos)>,
}

impl History {
    pub(crate) fn is_empty(&self) -> bool {
        self.work.is_empty() && self.spans.is_empty()
    }

    /// Parses the entries of a whole record that concern the time after `since`.
    pub fn read(bytes: &[u8], now: Nanos, since: Nanos) -> Self {
        let mut history = Self::default();
        let Some(Heading { as_of, entries_written, .. }) = Heading::read(bytes, now) else { return history };
        for index in entries_written.saturating_sub(ENTRIES as u64)..entries_written {
            let at = HEADING_WORDS + 2 * (index as usize % ENTRIES);
            match (word(bytes, at), word(bytes, at + 1)) {
                (began, work @ ..SPAN) if began >= since => history.work.push((began, work)),
                (began, end @ SPAN..) if end - SPAN >= since => {
                    history.spans.push((began, (end - SPAN).min(as_of + MAX_SILENCE)))
                }
                _ => {}
            }
        }
        history
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_open_span_of_a_process_that_has_fallen_silent_ends_soon_after_its_last_sign_of_life() {
        let record = ActivityRecord::default();
        record.sign(1000, Identity { pid_namespace: 1, driver_pid: 2 }, Priority::Normal, false);
        record.open_span(900);
        assert_eq!(History::read(&record.to_bytes(), 2000, 0).spans, [(900, 1000 + MAX_SILENCE)]);
    }
}
