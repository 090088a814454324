//! The error for a variable whose value cannot be read.

use crate::model::InvalidValue;

/// A variable whose value cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// One of aliquot's variables is invalid.
    #[error("{0}: {1}")]
    Own(&'static str, InvalidValue),
    /// One of HAMi's variables is invalid.
    #[error("{name}: {value:?} is not {wanted}")]
    Hami {
        /// The variable's name.
        name: String,
        /// The first characters of its value.
        value: String,
        /// What the value should have been.
        wanted: &'static str,
    },
}
