//! The error for a ledger that cannot be used.

use std::io;
use std::path::PathBuf;

use super::layout::{MAX_CARDS, MAX_PROCESSES};

/// Why a ledger cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file could not be created, opened, mapped or locked.
    #[error("cannot use the ledger {}: {}", .0.display(), .1)]
    File(PathBuf, #[source] io::Error),
    /// Something other than aliquot has written to the file.
    #[error("the ledger {} is damaged, or from another version of aliquot", .0.display())]
    Damaged(PathBuf),
    /// Every slot is taken.
    #[error("more than {MAX_PROCESSES} processes of one tenant use CUDA at once")]
    TooManyProcesses,
    /// Every card entry is taken.
    #[error("one tenant uses more than {MAX_CARDS} cards")]
    TooManyCards,
}
