//! Injects faults into a machine's cards: a lost card, a switch to MIG mode, or an Xid error.
//!
//! `aliquot simulator set` and `aliquot simulator xid` write the faults to plain files in the machine's folder.
//! The simulated NVML reads those files on each call, so a fault also reaches processes that are running.

use std::fs::{self, OpenOptions, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use crate::error::Error;
use crate::machine::Machine;

/// This file has one line, `CARD CODE`, for each Xid so far.
const XIDS_FILE: &str = "xids";

/// Says whether a card can be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// The card works.
    Healthy,
    /// The card has fallen off the PCI bus.
    Lost,
    /// The card has been switched to Multi-Instance GPU (MIG) mode.
    Mig,
}

/// Describes an Xid, which is NVIDIA's name for an error that the driver reports about a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Xid {
    /// The card's index in the machine.
    pub card: usize,
    /// NVIDIA's number for the error.
    pub code: u64,
}

impl Machine {
    /// Returns a card's present condition.
    pub fn condition(&self, card: usize) -> Condition {
        match fs::read(self.dir.join(condition_file(card))).as_deref() {
            Ok(b"Lost") => Condition::Lost,
            Ok(b"Mig") => Condition::Mig,
            _ => Condition::Healthy,
        }
    }

    /// Changes a card's condition for every process.
    pub fn set_condition(&self, card: usize, condition: Condition) -> Result<(), Error> {
        self.change_card(card, || {
            let mut temporary = tempfile::NamedTempFile::new_in(&self.dir)?;
            write!(temporary, "{condition:?}")?;
            temporary.as_file().set_permissions(Permissions::from_mode(0o644))?;
            temporary.persist(self.dir.join(condition_file(card)))?;
            Ok(())
        })
    }

    /// Returns every Xid so far, oldest first.
    pub fn xids(&self) -> Vec<Xid> {
        let log = fs::read_to_string(self.dir.join(XIDS_FILE)).unwrap_or_default();
        // A line without a newline is still being written, and is skipped.
        let parse = |line: &str| {
            let (card, code) = line.strip_suffix('\n')?.split_once(' ')?;
            Some(Xid { card: card.parse().ok()?, code: code.parse().ok()? })
        };
        log.split_inclusive('\n').filter_map(parse).collect()
    }

    /// Reports an Xid to every process that is listening for one.
    pub fn raise(&self, Xid { card, code }: Xid) -> Result<(), Error> {
        self.change_card(card, || {
            let mut log = OpenOptions::new().append(true).create(true).open(self.dir.join(XIDS_FILE))?;
            log.set_permissions(Permissions::from_mode(0o644))?;
            log.write_all(format!("{card} {code}\n").as_bytes())
        })
    }

    /// Checks that `card` exists, then runs `change` and adds the folder to its error.
    fn change_card(&self, card: usize, change: impl FnOnce() -> std::io::Result<()>) -> Result<(), Error> {
        let count = self.settings().cards_mib.len();
        if card >= count {
            return Err(Error::NoSuchCard { card, last: count - 1 });
        }
        change().map_err(|error| Error::File(self.dir.clone(), error))
    }
}

/// Returns the name of the file that holds a card's condition.
fn condition_file(card: usize) -> String {
    format!("condition-{card}")
}
