//! The error that creating, opening or changing a machine's folder can return.
//! The `aliquot simulator` commands print its messages as they are.

use std::io;
use std::path::PathBuf;

/// Says why a machine could not be created, opened or changed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The folder has no settings file.
    #[error("there is no simulated machine in {}", .0.display())]
    Missing(PathBuf),
    /// The folder already has a settings file.
    #[error("there is already a simulated machine in {}; delete the folder to start again", .0.display())]
    Exists(PathBuf),
    /// The settings break the rule that this text states.
    #[error("impossible settings: {0}")]
    Settings(&'static str),
    /// A card's index is past the machine's last card.
    #[error("there is no card {card}: the machine's cards are 0 to {last}")]
    NoSuchCard {
        /// The index that was asked for.
        card: usize,
        /// The index of the machine's last card.
        last: usize,
    },
    /// A file in this folder could not be read or written.
    #[error("cannot use the simulated machine in {}: {}", .0.display(), .1)]
    File(PathBuf, io::Error),
}
