//! Names whoever took the time on a card where a tenant is short. The `meter` supplies the figures.

use super::estimate::Estimate;
use super::reading::TenantReading;
use super::status::{Taker, TakerKind};

/// A floor is promised to within this many points, and so is a ceiling.
pub const TOLERANCE: f64 = 3.0;
/// Whoever has had less than this percentage of the card counts as idle.
const MIN_PERCENT: f64 = 1.0;
/// The list is cut to this length, which also bounds the number of series in the metrics.
const MAX_TAKERS: usize = 5;

/// Returns the takers, largest first. `tenants` pairs each tenant with the percentage that its managed processes had,
/// and `uncounted` is the percentage that no limiter counted.
pub fn find(tenants: &[(&TenantReading, f64)], estimates: &[Estimate], uncounted: f64) -> Vec<Taker> {
    let taker = |kind, percent| Taker { kind, tenant: None, pid: None, command: None, percent };

    let over_booking = tenants.iter().filter_map(|&(tenant, busy)| {
        let excess = busy - tenant.booked.unwrap_or(0.0);
        let is_taker = if tenant.booked.is_some() { excess > TOLERANCE } else { excess >= MIN_PERCENT };
        is_taker.then(|| Taker { tenant: Some(tenant.name.clone()), ..taker(TakerKind::Tenant, excess) })
    });
    let unmanaged =
        estimates.iter().filter(|estimate| estimate.percent >= MIN_PERCENT).filter_map(|estimate| {
            let process = estimate.unmanaged?;
            Some(Taker {
                tenant: process.tenant.clone(),
                pid: Some(process.pid),
                command: process.command.clone(),
                ..taker(TakerKind::Unmanaged, estimate.percent)
            })
        });
    // An idle tenant's booking takes nothing from the others.
    let at_work = tenants.iter().filter(|(_, busy)| *busy >= MIN_PERCENT);
    let excess = at_work.filter_map(|(tenant, _)| tenant.booked).sum::<f64>() - 100.0;
    let overbooking = (excess >= MIN_PERCENT).then(|| taker(TakerKind::Overbooking, excess));

    let mut takers: Vec<_> = over_booking.chain(unmanaged).chain(overbooking).collect();
    takers.sort_by(|one, other| other.percent.total_cmp(&one.percent));
    takers.truncate(MAX_TAKERS);
    if takers.is_empty() {
        takers.push(taker(TakerKind::Unknown, uncounted));
    }
    takers
}
