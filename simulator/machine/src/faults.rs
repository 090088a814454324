//! What has gone wrong with a card. It is kept in plain files beside the state, which running processes read.

use std::fs::{self, OpenOptions, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use crate::{Error, Machine};

const XIDS_FILE: &str = "xids";

/// Whether a card can be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// It works.
    Healthy,
    /// It has fallen off the bus.
    Lost,
    /// It has been switched to MIG mode.
    Mig,
}

/// An error that the driver has reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Xid {
    /// The card's index in the machine.
    pub card: usize,
    /// NVIDIA's number for the error.
    pub code: u64,
}

impl Machine {
    /// A card's condition at this instant.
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
            let mut draft = tempfile::NamedTempFile::new_in(&self.dir)?;
            write!(draft, "{condition:?}")?;
            draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
            draft.persist(self.dir.join(condition_file(card)))?;
            Ok(())
        })
    }

    /// Every Xid so far, oldest first.
    pub fn xids(&self) -> Vec<Xid> {
        let log = fs::read_to_string(self.dir.join(XIDS_FILE)).unwrap_or_default();
        let xid = |line: &str| {
            let (card, code) = line.strip_suffix('\n')?.split_once(' ')?;
            Some(Xid { card: card.parse().ok()?, code: code.parse().ok()? })
        };
        log.split_inclusive('\n').filter_map(xid).collect()
    }

    /// Reports an Xid to every process that is listening for one.
    pub fn raise(&self, Xid { card, code }: Xid) -> Result<(), Error> {
        self.change_card(card, || {
            let mut log = OpenOptions::new().append(true).create(true).open(self.dir.join(XIDS_FILE))?;
            log.set_permissions(Permissions::from_mode(0o644))?;
            log.write_all(format!("{card} {code}\n").as_bytes())
        })
    }

    fn change_card(&self, card: usize, change: impl FnOnce() -> std::io::Result<()>) -> Result<(), Error> {
        let count = self.settings().cards_mib.len();
        if card >= count {
            return Err(Error::NoSuchCard { card, last: count - 1 });
        }
        change().map_err(|error| Error::File(self.dir.clone(), error))
    }
}

fn condition_file(card: usize) -> String {
    format!("condition-{card}")
}
