//! The earlier names of the ledger's and the board's methods.

use std::path::Path;

use crate::ledger::board::{Neighbour, OwnRecord};
use crate::ledger::{CardId, Ledger};
use crate::limiter::{ActivityRecord, Heading, TokenBucket};
use crate::model::time::Nanos;
use crate::model::{Bytes, Cores};

impl Ledger {
    /// An earlier name for [`Self::token_bucket`].
    #[deprecated(note = "use `token_bucket`")]
    pub fn allowance(&self, card: CardId, cores: Cores) -> TokenBucket<'_> {
        self.token_bucket(card, cores)
    }

    /// An earlier name for [`Self::locks_survive_close_in`].
    #[deprecated(note = "use `locks_survive_close_in`")]
    pub fn is_sturdy_in(dir: &Path) -> bool {
        Self::locks_survive_close_in(dir)
    }

    /// An earlier name for [`Self::tracking_forks`].
    #[deprecated(note = "use `tracking_forks`")]
    pub fn minding_children(self) -> Self {
        self.tracking_forks()
    }

    /// An earlier name for [`Self::reap`].
    #[deprecated(note = "use `reap`")]
    pub fn forget_the_dead(&self) {
        self.reap();
    }

    /// An earlier name for [`Self::reap_and_recount`].
    #[deprecated(note = "use `reap_and_recount`")]
    pub fn recount_the_dead(&self, card: CardId, listed: impl Fn(u32) -> Bytes) {
        self.reap_and_recount(card, listed);
    }
}

impl OwnRecord {
    /// An earlier name for [`Self::record`].
    #[deprecated(note = "use `record`")]
    pub fn notice(&self) -> &ActivityRecord {
        self.record()
    }

    /// An earlier name for [`Self::remove`].
    #[deprecated(note = "use `remove`")]
    pub fn take_down(&self) {
        self.remove();
    }
}

impl Neighbour {
    /// An earlier name for [`Self::current_heading`].
    #[deprecated(note = "use `current_heading`")]
    pub fn look(&self, now: Nanos) -> Option<Heading> {
        self.current_heading(now)
    }
}
