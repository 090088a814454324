//! Records the most that the tenant has ever held, without slowing the allocations that stay below that peak.

use aliquot_share::time::MILLISECOND;

use crate::base::clock::{self, RateLimit};
use crate::base::shield::Shield;
use crate::state::memory::allocations::PAGE;
use crate::state::memory::{Account, AccountState};

/// Updates the peak if the latest reservation may have exceeded it. Call it only after a call has succeeded, so that
/// a failed call leaves no peak.
#[inline(always)]
pub fn update_if_exceeded(account: &Account, state: &mut AccountState) {
    if state.tenant_claimed > state.peak_to_beat {
        update(account, state);
    }
}

/// Raises the peak to what the tenant holds now, if that is more.
#[cold]
#[inline(never)]
pub fn update(account: &Account, state: &mut AccountState) {
    static REAP_TIMER: RateLimit = RateLimit::new(100 * MILLISECOND);
    let _shield = Shield::raise();
    let held = account.held_by_tenant();
    // A dead process's memory is still in the ledger but no longer on the card, so it must not count towards a peak.
    if held > account.counters.peak() && held > state.held() && REAP_TIMER.allows(clock::now()) {
        account.reap();
    }
    account.counters.note_held(account.held_by_tenant());
    state.tenant_claimed = 0;
    // A small allocation reserves a page that it seldom needs. Without this margin, each one would come here.
    state.peak_to_beat = account.counters.peak().0.saturating_add(PAGE);
}
