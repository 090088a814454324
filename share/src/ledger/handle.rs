//! An open ledger: the mapped file in which all the processes of a tenant record what they hold.
//!
//! This file opens it and reads its totals. A process writes through a [`Member`](super::Member), and `reap` clears
//! the slots of dead processes.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;

use super::error::Error;
use super::file::{self, reopen};
use super::layout::{FORMAT, IN_USE_BYTE, MAX_CARDS, MAX_PROCESSES, Mapping, SIZE, Slot, claim, key_of};
use super::locking::{self, FileId, HeldLock, Lock};
use crate::limiter::TokenBucket;
use crate::model::{Bytes, Cores};

/// No driver has needed this much for a context, so a larger stored figure must be damage.
pub(super) const LARGEST_CONTEXT: Bytes = Bytes::from_mib(4096);

/// The index of a card's entry in one ledger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CardId(usize);

impl CardId {
    /// Returns the index, which is below [`MAX_CARDS`].
    #[inline(always)]
    pub fn index(self) -> usize {
        self.0 % MAX_CARDS
    }
}

/// A process that holds memory on a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holder {
    /// Its PID in its own PID namespace.
    pub pid: u32,
    /// Its PID as the driver reports it, once known.
    pub driver_pid: Option<u32>,
    /// The memory that it holds.
    pub held: Bytes,
}

/// A tenant's ledger.
pub struct Ledger {
    pub(super) path: PathBuf,
    file_id: FileId,
    pub(super) map: Mapping,
    /// Keeps [`Self::remove_if_unused`] from deleting the file.
    _in_use: HeldLock,
    /// See [`Self::tracking_forks`].
    pub(super) tracks_forks: bool,
}

impl Ledger {
    /// Opens the ledger at `path`, or creates it.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let ledger = file::retry_while_busy(|| Self::try_open(path))
            .map_err(|error| Error::File(path.to_owned(), error))?;
        if ledger.map.format.load(SeqCst) != FORMAT {
            return Err(ledger.damaged());
        }
        Ok(ledger)
    }

    fn try_open(path: &Path) -> io::Result<Self> {
        let file = file::open_or_create(path, FORMAT, SIZE)?;
        let file_id = FileId::of(&file)?;
        let map = Mapping::new(&file)?;
        let in_use = file::keep_in_use(file, path)?;
        Ok(Self { path: path.to_owned(), file_id, map, _in_use: in_use, tracks_forks: false })
    }

    /// Returns whether a member of a ledger in `dir` keeps its slot even if its process closes every descriptor.
    pub fn locks_survive_close_in(dir: &Path) -> bool {
        File::open(dir).is_ok_and(|dir| locking::mapping_keeps_lock(&dir))
    }

    /// Returns the addresses at which the file is mapped. Reading there raises SIGBUS if the file has been truncated.
    pub fn addresses(&self) -> std::ops::Range<usize> {
        self.map.addresses()
    }

    /// Returns whether any process has the ledger at `path` open.
    pub fn is_in_use(path: &Path) -> bool {
        file::open(path)
            .and_then(|file| locking::would_fail(&file, Lock::Exclusive, IN_USE_BYTE))
            .unwrap_or(false)
    }

    /// Deletes the ledger at `path` if no process has it open. The tenant's next process starts a new one.
    pub fn remove_if_unused(path: &Path) -> io::Result<()> {
        let file = file::open(path)?;
        if locking::try_lock(&file, Lock::Exclusive, IN_USE_BYTE)? {
            // Another process may have replaced the file since it was opened, and the new file may be in use.
            reopen(path, FileId::of(&file)?)?;
            fs::remove_file(path)?;
        }
        Ok(())
    }

    /// Returns the entry of the card with this UUID, and claims a free entry if the card has none.
    pub fn card(&self, uuid: u128) -> Result<CardId, Error> {
        let halves = [(uuid >> 64) as u64, uuid as u64];
        let fold = |[high, low]: [u64; 2]| key_of(u128::from(high) << 64 | u128::from(low));
        for (index, entry) in self.map.cards.iter().enumerate() {
            if claim(&entry.key, fold(halves)) {
                entry.uuid[0].store(halves[0], SeqCst);
                entry.uuid[1].store(halves[1], SeqCst);
                return Ok(CardId(index));
            }
            // An entry whose key does not match its UUID might be this card's, and skipping it would give the card a
            // second cap. A zero half is no damage: the process that claimed the entry has yet to write it.
            let stored = [0, 1].map(|half| entry.uuid[half].load(SeqCst));
            if !stored.contains(&0) && fold(stored) != entry.key.load(SeqCst) {
                return Err(self.damaged());
            }
        }
        Err(Error::TooManyCards)
    }

    /// Returns the memory that the tenant holds on a card. Dead processes count until [`Self::reap`].
    #[inline]
    pub fn held(&self, card: CardId) -> Bytes {
        Bytes(
            self.slots().iter().fold(0, |sum, slot| sum.saturating_add(slot.held[card.index()].load(SeqCst))),
        )
    }

    /// Returns the processes that hold memory on a card.
    pub fn holders(&self, card: CardId) -> Vec<Holder> {
        let holder = |slot: &Slot| Holder {
            pid: slot.pid.load(SeqCst),
            driver_pid: Some(slot.driver_pid.load(SeqCst)).filter(|&pid| pid != 0),
            held: Bytes(slot.held[card.0].load(SeqCst)),
        };
        self.slots().iter().map(holder).filter(|holder| holder.held > Bytes(0)).collect()
    }

    /// Returns the token bucket that all the tenant's processes with this cores share use on a card.
    ///
    /// Each share has its own bucket. A process that is held to less than its tenant is charged to both buckets, so
    /// its tighter limit does not slow the tenant's other processes.
    pub fn token_bucket(&self, card: CardId, cores: Cores) -> TokenBucket<'_> {
        let [debts @ .., overflow] = &self.map.cards[card.0].debts;
        let debt = debts.iter().find(|debt| claim(&debt.cores, cores.0.of(10_000)));
        TokenBucket::new(&debt.unwrap_or(overflow).paid_until, cores)
    }

    /// Returns the size of the smallest context that the tenant has had on a card, or zero if it has had none.
    pub fn smallest_context(&self, card: CardId) -> Bytes {
        let stored = Bytes(self.map.cards[card.0].smallest_context.load(SeqCst));
        if stored <= LARGEST_CONTEXT { stored } else { Bytes(0) }
    }

    /// Records the measured size of a context.
    pub fn note_context(&self, card: CardId, size: Bytes) {
        let smaller = |known| (known == 0 || size.0 < known).then_some(size.0);
        let _ = self.map.cards[card.0].smallest_context.fetch_update(SeqCst, SeqCst, smaller);
    }

    #[cold]
    pub(super) fn damaged(&self) -> Error {
        Error::Damaged(self.path.clone())
    }

    /// Returns the slots that have ever been used.
    #[inline]
    pub(super) fn slots(&self) -> &[Slot] {
        &self.map.slots[..self.map.slots_used.load(SeqCst).min(MAX_PROCESSES as u64) as usize]
    }

    /// Opens the file again. Locks belong to an open file, so each lock that must be apart from the others needs this.
    pub(super) fn reopen(&self) -> io::Result<File> {
        reopen(&self.path, self.file_id)
    }
}
