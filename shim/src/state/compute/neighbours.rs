//! This process's activity record on the board, and the records of its neighbours, which are the other processes on
//! the same card. The limiter reads them to share the card's time.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use aliquot_share::Uuid;
use aliquot_share::board::{Neighbour, OwnRecord};
use aliquot_share::limiter::{BoardFile, Peer};

use crate::base::clock;
use crate::base::lock::{Leaf, OnceCell, RwLock};
use crate::base::logging::warn_once;

/// Holds one card's activity records.
pub struct Neighbours {
    /// This process's file on the board, once there is a board that it can use.
    own_record: OnceCell<Leaf, &'static OwnRecord>,
    pub pid_namespace: u64,
    /// The neighbours that the last scan of the board found.
    found: RwLock<Leaf, Vec<Neighbour>>,
}

impl Neighbours {
    pub fn new() -> Self {
        Self {
            own_record: OnceCell::new(),
            pid_namespace: std::fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino()),
            found: RwLock::default(),
        }
    }

    /// Creates this process's activity record for a card, unless it has one.
    pub fn join(&self, board: &Path, card: Uuid) {
        let create = || OwnRecord::new(board, card.0).map(|record| &*Box::leak(Box::new(record)));
        if let Err(error) = self.own_record.get_or_try_init(create) {
            warn_once!(
                "cannot use the board {}, so this process has no floor, burst or priority, and cannot respect those \
                 of its neighbours: {error}",
                board.display()
            );
        }
    }

    pub fn own_record(&self) -> Option<&'static OwnRecord> {
        self.own_record.get().copied()
    }

    /// Returns the contents of this process's record. Without one, they go to private memory that nobody reads.
    pub fn file(&self) -> &'static BoardFile {
        // SAFETY: every field is an atomic integer, for which zero is valid.
        static UNREAD: BoardFile = unsafe { std::mem::zeroed() };
        self.own_record().map_or(&UNREAD, OwnRecord::file)
    }

    /// Reads the neighbours' records. With `rescan`, it first lists the board again to find new neighbours.
    pub fn peers(&self, rescan: bool) -> Vec<Peer> {
        if let Some(own_record) = self.own_record().filter(|_| rescan) {
            let found = own_record.neighbours(clock::now());
            *self.found.write() = found;
        }
        self.found.read().iter().filter_map(|neighbour| neighbour.peer(clock::now())).collect()
    }
}
