//! The ledger file's format, version 1. An empty ledger is the format word followed by zeroes.
//!
//! Released libraries share these files with new ones, so no field may move or change its meaning.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::MmapRaw;

/// The most cards that one tenant can use.
pub const MAX_CARDS: usize = 32;
/// The most processes of one tenant that can use CUDA at once.
pub const MAX_PROCESSES: usize = 1024;

/// Every process that has the ledger open holds a shared lock on this byte.
pub(super) const IN_USE_BYTE: usize = MAX_PROCESSES;
/// A slot's process, and every child that it forks, hold a shared lock on this byte plus the slot's index.
pub(super) const FIRST_FAMILY_BYTE: usize = IN_USE_BYTE + 1;
/// The first word of the file.
pub(super) const FORMAT: u64 = u64::from_le_bytes(*b"aliquot1");
pub(super) const SIZE: u64 = size_of::<Layout>() as u64;

/// The whole file.
#[repr(C)]
pub(super) struct Layout {
    pub format: AtomicU64,
    /// No slot at or past this index has been used.
    pub slots_used: AtomicU64,
    pub cards: [CardEntry; MAX_CARDS],
    pub slots: [Slot; MAX_PROCESSES],
}

/// What all the tenant's processes share about one card.
#[repr(C)]
pub(super) struct CardEntry {
    /// The card's [`key_of`], or zero if the entry is free. It is one word so that one atomic step claims the entry.
    pub key: AtomicU64,
    pub uuid: [AtomicU64; 2],
    pub smallest_context: AtomicU64,
    pub debts: [Debt; 16],
}

/// The token bucket of all the processes that are held to one cores share.
#[repr(C)]
pub(super) struct Debt {
    /// The share in hundredths of a percent, or zero if the entry is free.
    pub cores: AtomicU64,
    /// The bucket's state: the instant at which it is neither in debt nor in credit.
    pub paid_until: AtomicU64,
}

/// One process. It counts as alive while it holds an exclusive lock on the byte at the slot's index.
#[repr(C)]
pub(super) struct Slot {
    pub pid: AtomicU32,
    pub driver_pid: AtomicU32,
    /// Set from the process's first timed launch until it exits normally. See `Member::set_may_owe_time`.
    pub may_owe_time: AtomicU64,
    /// The bytes that the process holds on each card.
    pub held: [AtomicU64; MAX_CARDS],
}

/// Folds a card's UUID into one word that is never zero.
pub(super) fn key_of(uuid: u128) -> u64 {
    (((uuid >> 64) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ uuid as u64) | 1 << 63
}

/// Writes `value` to `word` if that is still zero, and returns whether it now holds `value`.
pub(super) fn claim(word: &AtomicU64, value: u64) -> bool {
    let (Ok(before) | Err(before)) = word.fetch_update(SeqCst, SeqCst, |now| (now == 0).then_some(value));
    before == 0 || before == value
}

/// A ledger file that is mapped into memory.
pub(super) struct Mapping(MmapRaw);

impl Mapping {
    pub fn new(file: &File) -> io::Result<Self> {
        let map = MmapRaw::map_raw(file)?;
        if map.len() as u64 != SIZE {
            return Err(io::Error::other(format!("it has {} bytes, and a ledger has {SIZE}", map.len())));
        }
        Ok(Self(map))
    }

    pub fn addresses(&self) -> std::ops::Range<usize> {
        self.0.as_ptr().addr()..self.0.as_ptr().addr() + self.0.len()
    }
}

impl Deref for Mapping {
    type Target = Layout;

    fn deref(&self) -> &Layout {
        // SAFETY: the mapping is page-aligned and as large as a `Layout`, which is all atomics: any
        // bytes are valid, and other processes may change them at any time.
        unsafe { &*self.0.as_ptr().cast() }
    }
}
