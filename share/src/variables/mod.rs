//! The share that a process's variables ask for. It can only tighten a policy.

mod hami;

use std::ffi::OsString;
use std::str::FromStr;

pub use hami::Hami;

use crate::locations::{CORES_VARIABLE, MEMORY_VARIABLE};
use crate::{InvalidValue, Share};

/// A variable whose value cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// One of aliquot's.
    #[error("{0}: {1}")]
    Own(&'static str, InvalidValue),
    /// One of HAMi's.
    #[error("{name}: {value:?} is not {wanted}")]
    Hami {
        /// The variable.
        name: String,
        /// The start of its value.
        value: String,
        /// What that should have been.
        wanted: &'static str,
    },
}

/// What an environment asks for.
#[derive(Debug, Default)]
pub struct Variables {
    /// In aliquot's variables.
    pub own: Share,
    /// In HAMi's.
    pub hami: Hami,
}

impl Variables {
    /// From names and values.
    pub fn read(environment: &[(OsString, OsString)]) -> Result<Self, Error> {
        let (memory, cores) = (value(environment, MEMORY_VARIABLE)?, value(environment, CORES_VARIABLE)?);
        Ok(Self { own: Share { memory, cores, ..Share::default() }, hami: Hami::read(environment)? })
    }

    /// Whether they ask for anything.
    pub fn is_a_share(&self) -> bool {
        self.own != Share::default() || self.hami.is_a_share()
    }

    /// The shares of the card with this index in NVML, or the tightest if that is not known. Both apply.
    pub fn on_card(&self, index: Option<usize>) -> [Share; 2] {
        [self.own, self.hami.on_card(index)]
    }
}

fn value<T>(environment: &[(OsString, OsString)], name: &'static str) -> Result<Option<T>, Error>
where
    T: FromStr<Err = InvalidValue>,
{
    let text = environment.iter().find(|(known, _)| known == name).map(|(_, text)| text.to_string_lossy());
    text.filter(|text| !text.is_empty())
        .map(|text| text.parse().map_err(|error| Error::Own(name, error)))
        .transpose()
}
