//! Tells a process that has no limit on its time when a neighbour appears on the board.
//!
//! Such a process runs without a limiter, at no cost, for as long as nobody on its card could need it to yield. The
//! thread that does the polling is in `ops::resize`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use aliquot_share::time::{MILLISECOND, Nanos};
use aliquot_share::{Uuid, board};

use crate::base::lock::{Leaf, Mutex};

/// Holds a folder's change time.
type Version = Option<(i64, i64)>;

/// Watches the board that the process shares with other tenants.
pub struct BoardWatcher {
    dir: PathBuf,
    /// The folder's version at each of the last two polls.
    seen: Mutex<Leaf, [Version; 2]>,
}

impl BoardWatcher {
    /// The time between polls. It is less than a new neighbour needs to create its context, and a neighbour's credit
    /// makes up for what it may lose meanwhile.
    pub const INTERVAL: Nanos = 50 * MILLISECOND;

    pub fn new(dir: PathBuf) -> Self {
        Self { dir, seen: Mutex::default() }
    }

    /// Returns whether a record may have been added since the last call.
    ///
    /// A change is reported twice, because a second change in the same tick of the file system's clock would not show.
    pub fn has_changed(&self) -> bool {
        let version = fs::metadata(&self.dir).ok().map(|dir| (dir.ctime(), dir.ctime_nsec()));
        let mut seen = self.seen.lock();
        let before = std::mem::replace(&mut *seen, [version; 2]);
        seen[0] = before[1];
        before != [version; 2]
    }

    /// Returns whether another process on this card has a record on the board.
    pub fn has_neighbour(&self, card: Uuid) -> bool {
        board::has_records(&self.dir, card.0)
    }
}
