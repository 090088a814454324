//! Turns a tenant's counters of seconds in two statuses into percentages of the time between them.

use aliquot_share::status::{Status, TenantStatus};

/// Holds the percentages of the time for which a tenant had the card, and for which it was throttled.
#[derive(Clone, Copy, Default)]
pub struct Rates {
    pub busy: Option<f64>,
    pub throttled: Option<f64>,
}

impl Rates {
    /// Returns the rates of a tenant in `now`, or `None` if `before` has no earlier figures for that tenant.
    pub fn of(tenant: &TenantStatus, now: &Status, before: Option<&Status>) -> Option<Self> {
        let before = before?;
        let earlier =
            before.tenants.iter().find(|other| other.card == tenant.card && other.name == tenant.name)?;
        let seconds = now.unix_ms.checked_sub(before.unix_ms).filter(|&ms| ms > 0)? as f64 / 1000.0;
        // A counter that has fallen belongs to a new tenant of the same name.
        let percent =
            |now: f64, then: f64| (now >= then).then(|| (100.0 * (now - then) / seconds).min(100.0));
        Some(Self {
            busy: tenant.busy_seconds.zip(earlier.busy_seconds).and_then(|(now, then)| percent(now, then)),
            throttled: percent(tenant.throttled_seconds, earlier.throttled_seconds),
        })
    }
}
