//! Reads aliquot's own share variables, and gathers them with HAMi's.

use std::ffi::OsString;
use std::str::FromStr;

use super::error::Error;
use super::hami::Hami;
use crate::model::locations::{CORES_VARIABLE, MEMORY_VARIABLE};
use crate::model::{InvalidValue, Share};

/// The shares that a process's environment variables ask for.
#[derive(Debug, Default)]
pub struct Variables {
    /// The share in aliquot's variables.
    pub own: Share,
    /// The limits in HAMi's variables.
    pub hami: Hami,
}

impl Variables {
    /// Parses an environment, given as names and values.
    pub fn read(environment: &[(OsString, OsString)]) -> Result<Self, Error> {
        let memory = value(environment, MEMORY_VARIABLE)?;
        let cores = value(environment, CORES_VARIABLE)?;
        Ok(Self { own: Share { memory, cores, ..Share::default() }, hami: Hami::read(environment)? })
    }

    /// Returns whether the variables ask for any limit.
    pub fn is_a_share(&self) -> bool {
        self.own != Share::default() || self.hami.is_a_share()
    }

    /// Returns aliquot's share and HAMi's for the card with this index in NVML. Both of them apply.
    ///
    /// If the index is unknown, HAMi's share is the tightest that it has for any card.
    pub fn on_card(&self, index: Option<usize>) -> [Share; 2] {
        [self.own, self.hami.on_card(index)]
    }
}

/// Parses one variable. An empty variable counts as unset.
fn value<T>(environment: &[(OsString, OsString)], name: &'static str) -> Result<Option<T>, Error>
where
    T: FromStr<Err = InvalidValue>,
{
    let text = environment.iter().find(|(known, _)| known == name).map(|(_, text)| text.to_string_lossy());
    text.filter(|text| !text.is_empty())
        .map(|text| text.parse().map_err(|error| Error::Own(name, error)))
        .transpose()
}
