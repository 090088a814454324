//! The handle by which a program refers to a card, or to its MIG instance.

use aliquot_simulator::abi::Out;
use aliquot_simulator::{CardIdentity, Condition};

use crate::error::{Error, Result};
use crate::export::machine;

/// A card's handle is this number plus the card's index in the machine.
const FIRST_CARD_HANDLE: usize = 0x2000_0000;
/// A MIG instance's handle is this number plus its card's index in the machine.
const FIRST_INSTANCE_HANDLE: usize = 0x3000_0000;

/// NVML's structures have this value in place of the ID of a MIG instance, when none applies.
pub const NO_MIG_INSTANCE: u32 = u32::MAX;

/// Mirrors `nvmlDevice_t`. It may hold any value that the program passed.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Device(usize);

impl Device {
    pub fn of_card(card: usize) -> Self {
        Self(FIRST_CARD_HANDLE + card)
    }

    pub fn of_instance(card: usize) -> Self {
        Self(FIRST_INSTANCE_HANDLE + card)
    }

    /// Returns the handle of the first visible card that `matches`. It fails if that card is lost.
    pub fn find(matches: impl Fn(CardIdentity) -> bool) -> Result<Self> {
        let card = machine()?.visible_cards().iter().find(|&&card| matches(CardIdentity(card)));
        Self::of_card(*card.ok_or(Error::NotFound)?).card().map(Self::of_card)
    }

    pub fn is_instance(self) -> bool {
        self.0 >= FIRST_INSTANCE_HANDLE
    }

    /// Returns the card's index in the machine. It fails if the handle is invalid or the card is lost.
    pub fn card(self) -> Result<usize> {
        let machine = machine()?;
        let first = if self.is_instance() && machine.settings().mig {
            FIRST_INSTANCE_HANDLE
        } else {
            FIRST_CARD_HANDLE
        };
        let card = self.0.checked_sub(first).filter(|card| machine.visible_cards().contains(card));
        let card = card.ok_or(Error::InvalidArgument)?;
        if machine.condition(card) == Condition::Lost { Err(Error::GpuIsLost) } else { Ok(card) }
    }

    /// Returns the card's index for a question about memory or processes, which in MIG mode must name the instance.
    pub fn readable_card(self) -> Result<usize> {
        let card = self.card()?;
        if machine()?.settings().mig && !self.is_instance() { Err(Error::NoPermission) } else { Ok(card) }
    }

    pub fn identity(self) -> Result<CardIdentity> {
        self.card().map(CardIdentity)
    }

    /// Checks the handle, and then writes `value` to `result`.
    pub fn reply<T>(self, result: Out<T>, value: T) -> Result {
        self.card()?;
        Ok(result.set(value)?)
    }
}
