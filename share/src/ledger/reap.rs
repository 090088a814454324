//! Reaps the slots of dead processes, so that their memory stops counting against the cap.
//!
//! Death does not always free memory. The driver keeps a dead process's memory for as long as a child that it forked
//! has the device files open. Such a slot stays, and is lowered to what the driver still lists for it.

use std::fs::File;
use std::sync::atomic::Ordering::SeqCst;

use super::handle::{CardId, Ledger};
use super::layout::{FIRST_FAMILY_BYTE, Slot};
use super::locking::{self, Lock};
use crate::model::Bytes;

impl Ledger {
    /// Makes a dead process's memory go on counting while a child that it forked is alive.
    ///
    /// The caller should use [`Self::reap_and_recount`] to find out when that memory has gone.
    pub fn tracking_forks(mut self) -> Self {
        self.tracks_forks = true;
        self
    }

    /// Frees the slots of dead processes. If the file cannot be opened again, every process counts as alive.
    pub fn reap(&self) {
        self.reap_with(|_, _| ());
    }

    /// Does the same as [`Self::reap`], and also recounts the memory that forked children may be keeping on `card`.
    ///
    /// `listed` returns the memory that the driver lists for a PID. A dead process's figure is lowered to that.
    pub fn reap_and_recount(&self, card: CardId, listed: impl Fn(u32) -> Bytes) {
        self.reap_with(|file, slot| {
            let held = &slot.held[card.index()];
            let pid = slot.driver_pid.load(SeqCst);
            // After an `exec`, the old and the new program have the same PID, and the driver lists their memory
            // together. The new program is charged for all of it, so the old slot must not count it again.
            let is_successor = |(index, other): (usize, &Slot)| {
                other.driver_pid.load(SeqCst) == pid
                    && other.held[card.index()].load(SeqCst) > 0
                    && locking::is_locked_exclusively(file, index).unwrap_or(false)
            };
            if held.load(SeqCst) > 0 {
                let has_successor = self.slots().iter().enumerate().any(is_successor);
                held.fetch_min(if has_successor { 0 } else { listed(pid).0 }, SeqCst);
            }
        });
    }

    /// Clears the slot of each dead process. A slot whose memory a child may be keeping goes to `recount` instead.
    fn reap_with(&self, recount: impl Fn(&File, &Slot)) {
        let Ok(file) = self.reopen() else { return };
        for (index, slot) in self.slots().iter().enumerate() {
            let is_clear = slot.pid.load(SeqCst) == 0 && !holds_memory(slot);
            // The lock can be taken only if the owner is dead, and it keeps a new process out of the slot meanwhile.
            if !is_clear && locking::try_lock(&file, Lock::Shared, index).unwrap_or(false) {
                if self.may_outlive_process(&file, index) {
                    self.cancel_debts(slot);
                    recount(&file, slot);
                } else {
                    self.clear(slot);
                }
                // Closing the file would not release the lock if another thread has forked meanwhile.
                let _ = locking::try_lock(&file, Lock::Unlock, index);
            }
        }
    }

    /// Returns whether a slot's memory may still be on a card, and can be checked with the driver.
    pub(super) fn may_outlive_process(&self, file: &File, index: usize) -> bool {
        let slot = &self.map.slots[index];
        self.tracks_forks
            && slot.driver_pid.load(SeqCst) != 0
            && holds_memory(slot)
            && locking::would_fail(file, Lock::Exclusive, FIRST_FAMILY_BYTE + index).unwrap_or(false)
    }

    pub(super) fn clear(&self, slot: &Slot) {
        self.cancel_debts(slot);
        slot.held.iter().for_each(|held| held.store(0, SeqCst));
        slot.driver_pid.store(0, SeqCst);
        slot.pid.store(0, SeqCst);
    }

    /// Cancels the tenant's debt on each card that a killed process used. The process was charged for its kernels in
    /// advance, and they died with it.
    fn cancel_debts(&self, slot: &Slot) {
        let was_killed = slot.may_owe_time.swap(0, SeqCst) != 0;
        for (held, card) in slot.held.iter().zip(&self.map.cards) {
            if was_killed && held.load(SeqCst) > 0 {
                card.debts.iter().for_each(|debt| debt.paid_until.store(0, SeqCst));
            }
        }
    }
}

fn holds_memory(slot: &Slot) -> bool {
    slot.held.iter().any(|held| held.load(SeqCst) > 0)
}
