//! Works out who has had a card's time, which tenants fall short of their bookings, and who took that time.
//!
//! `aliquot top` and the agent each read a card about once a second, and give the [`Reading`] to a [`CardMeter`]. The
//! meter's figures go into the [`FullStatus`] and the metrics. Nothing here reads a clock or a file.
//!
//! - [`SampleReader`] turns NVML's samples into a rough figure for each process.
//! - `estimate` divides the time that no limiter has counted, and uses those figures only as weights.
//! - `takers` names whoever has had more than they booked.

mod estimate;
mod meter;
mod reading;
mod samples;
mod status;
mod takers;

pub use meter::CardMeter;
pub use reading::{ProcessReading, Reading, TenantReading};
pub use samples::{BusyTime, Sample, SampleReader};
pub use status::{CardEntry, CardTime, FullStatus, Taker, TakerKind, TenantEntry, TenantTime};

#[cfg(test)]
mod tests;
