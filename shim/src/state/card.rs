//! The cards that this process uses. Each has an account for memory and, if its time is limited, a limiter.
//! `ops::card` opens a card on its first use, and `ops::resize` keeps its limits up to date.

use aliquot_share::effective::{CardFacts, EffectiveLimits};
use aliquot_share::ledger::{CardId, MAX_CARDS};

use super::compute::CardLimiter;
use super::context_id::ContextId;
use super::lock_order;
use super::memory::Account;
use crate::base::driver::cuda::{self, GreenContext};
use crate::base::lock::{Mutex, OnceCell};

/// Holds this process's state on one card.
pub struct Card {
    /// The card's place in the tenant's ledger.
    pub id: CardId,
    pub device: cuda::Device,
    pub facts: CardFacts,
    pub account: Account,
    /// This lock is also held while any other context on the card is created or destroyed, so that each context's
    /// memory is measured alone.
    pub primary: Mutex<lock_order::Primary, Primary>,
    /// Is set once the card's time has been limited, or a neighbour has appeared on the board. It then stays, because
    /// other processes have come to rely on its activity record.
    pub limiter: OnceCell<lock_order::NewLimiter, Box<CardLimiter>>,
    /// The limits that the account and the limiter are enforcing.
    pub limits: Mutex<lock_order::CardLimits, Option<EffectiveLimits>>,
}

/// Tracks a card's primary context, which all its users in a process share by reference counting.
#[derive(Default)]
pub struct Primary {
    /// The primary context's ID, while that context exists.
    pub active: Option<ContextId>,
    /// How many references the shim has seen taken and not released.
    pub references: u32,
    /// The card's green contexts. Each holds one of the references.
    pub green_contexts: Vec<GreenContext>,
}

/// Holds the cards, by CUDA's ordinal.
///
/// Each is boxed, because the table is built on the stack of one of the program's threads, which may be small.
#[derive(Default)]
pub struct Cards([OnceCell<lock_order::OpenCard, Box<Card>>; MAX_CARDS]);

impl Cards {
    /// Returns the cell for a device's card, or `None` if the ordinal is out of range.
    pub fn cell(&self, device: cuda::Device) -> Option<&OnceCell<lock_order::OpenCard, Box<Card>>> {
        self.0.get(usize::try_from(device.0).ok()?)
    }

    /// Returns the card with ordinal 0, if it is open.
    #[inline(always)]
    pub fn first(&self) -> Option<&Card> {
        self.0[0].get().map(Box::as_ref)
    }

    /// Returns the cards that are open. It takes no lock.
    #[inline(always)]
    pub fn in_use(&self) -> impl Iterator<Item = &Card> {
        self.0.iter().filter_map(|cell| cell.get().map(Box::as_ref))
    }
}
