//! This process's activity record on the board, and the records of its neighbours, which are the other processes on
//! the same card. The limiter reads them to share the card's time.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use aliquot_share::Uuid;
use aliquot_share::board::{Neighbour, OwnRecord};
use aliquot_share::limiter::{BoardFile, Peer};

use crate::base::clock;
use crate::base::lock::{Leaf, RwLock};

/// Holds one card's activity records.
pub struct Neighbours {
    /// This process's file on the board, if there is a board that it can use.
    pub own_record: Option<&'static OwnRecord>,
    /// The contents of that file. Without a board, they are in private memory.
    pub file: &'static BoardFile,
    pub pid_namespace: u64,
    /// The neighbours that the last scan of the board found.
    found: RwLock<Leaf, Vec<Neighbour>>,
}

impl Neighbours {
    /// Creates this process's activity record for a card.
    pub fn join(board: Option<&Path>, card: Uuid) -> Self {
        let own_record = board.and_then(|board| create_record(board, card));
        Self {
            own_record,
            file: own_record.map_or_else(|| &*Box::leak(Box::default()), OwnRecord::file),
            pid_namespace: std::fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino()),
            found: RwLock::default(),
        }
    }

    /// Reads the neighbours' records. With `rescan`, it first lists the board again to find new neighbours.
    pub fn peers(&self, rescan: bool) -> Vec<Peer> {
        if let Some(own_record) = self.own_record.filter(|_| rescan) {
            let found = own_record.neighbours(clock::now());
            *self.found.write() = found;
        }
        self.found.read().iter().filter_map(|neighbour| neighbour.peer(clock::now())).collect()
    }
}

fn create_record(board: &Path, card: Uuid) -> Option<&'static OwnRecord> {
    match OwnRecord::new(board, card.0) {
        Ok(record) => Some(Box::leak(Box::new(record))),
        Err(error) => {
            log::warn!(
                "cannot use the board {}, so this process has no floor, burst or priority, and cannot respect those \
                 of its neighbours: {error}",
                board.display()
            );
            None
        }
    }
}
