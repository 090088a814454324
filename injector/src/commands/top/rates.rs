//! Turns a tenant's counters of seconds in two statuses into percentages of the time between them.

use aliquot_share::attribution::{FullStatus, TenantEntry};

/// Holds the percentages of the time for which a tenant had the card, and for which it was throttled.
#[derive(Clone, Copy, Default)]
pub struct Rates {
    pub busy: Option<f64>,
    pub is_busy_estimated: bool,
    pub throttled: Option<f64>,
    /// Whether the tenant's counters are known. Those of another user's tenant are not.
    pub has_counters: bool,
}

impl Rates {
    /// Returns the rates of a tenant in `now`. Those that need the tenant's figures in `before` may be unknown.
    pub fn of(tenant: &TenantEntry, now: &FullStatus, before: Option<&FullStatus>) -> Self {
        let counted = Self::from_counters(tenant, now, before).unwrap_or_default();
        // The agent of release 0.1 writes only the counters.
        let busy = tenant.time.busy_percent.or(counted.busy);
        let has_counters = !tenant.time.is_private;
        let throttled = counted.throttled.filter(|_| has_counters);
        Self { busy, is_busy_estimated: tenant.time.is_busy_estimated, throttled, has_counters }
    }

    fn from_counters(tenant: &TenantEntry, now: &FullStatus, before: Option<&FullStatus>) -> Option<Self> {
        let (tenant, before) = (&tenant.status, before?);
        let mut others = before.tenants.iter().map(|other| &other.status);
        let earlier = others.find(|other| other.card == tenant.card && other.name == tenant.name)?;
        let seconds = now.unix_ms.checked_sub(before.unix_ms).filter(|&ms| ms > 0)? as f64 / 1000.0;
        // A counter that has fallen belongs to a new tenant of the same name.
        let percent =
            |now: f64, then: f64| (now >= then).then(|| (100.0 * (now - then) / seconds).min(100.0));
        Some(Self {
            busy: tenant.busy_seconds.zip(earlier.busy_seconds).and_then(|(now, then)| percent(now, then)),
            throttled: percent(tenant.throttled_seconds, earlier.throttled_seconds),
            ..Self::default()
        })
    }
}
