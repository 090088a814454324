//! Estimates a tenant's utilisation from NVML's samples. Each `own` here lists the driver PIDs of its processes.
//!
//! On some drivers, a sample is one process's busy time. On others it is the whole card's, under the PID of whichever
//! process was running at that instant. These estimates are exact for the first kind, and right on average for the
//! second.

use crate::base::driver::nvml::{Sample, WideSample};

/// A window of this length holds only the latest sampling period.
const LATEST_US: u64 = 100_000;
/// A window of this length holds several periods. If each sample names one process, it takes that many to see how the
/// card is divided.
const RECENT_US: u64 = 1_000_000;

/// Gives access to either version of NVML's sample.
pub trait Row: Copy + Default {
    fn pid(self) -> u32;
    fn timestamp_us(self) -> u64;
    fn percent(self) -> u32;
    /// Returns a copy with those three values replaced.
    fn with(self, pid: u32, timestamp_us: u64, percent: u32) -> Self;
}

macro_rules! impl_row {
    ($($row:ty),*) => {$(
        impl Row for $row {
            fn pid(self) -> u32 {
                self.pid
            }

            fn timestamp_us(self) -> u64 {
                self.timestamp_us
            }

            fn percent(self) -> u32 {
                self.compute_percent.min(100)
            }

            fn with(mut self, pid: u32, timestamp_us: u64, percent: u32) -> Self {
                (self.pid, self.timestamp_us, self.compute_percent) = (pid, timestamp_us, percent);
                self
            }
        }
    )*};
}
impl_row!(Sample, WideSample);

/// Returns the timestamp from which to read samples. The window is one period for a tenant that is alone, and several
/// periods on a contended card.
pub fn window_start(samples: &[Sample], own: &[u32]) -> u64 {
    let newest = samples.iter().map(|sample| sample.timestamp_us).max().unwrap_or(0);
    let is_contended =
        samples.iter().any(|sample| !own.contains(&sample.pid) && newest - sample.timestamp_us < RECENT_US);
    newest.saturating_sub(if is_contended { RECENT_US } else { LATEST_US })
}

/// Returns the tenant's part of a card that is `card_percent` busy.
pub fn own_percent(samples: &[impl Row], own: &[u32], card_percent: u32) -> u32 {
    let all: u32 = samples.iter().map(|row| row.percent()).sum();
    let in_proportion = card_percent.min(100) * total_weight(samples, own) / all.max(1);
    // Other tenants' samples may be hidden. The tenant is then shown no more than its own latest samples add up to.
    in_proportion.min(own.iter().filter_map(|&pid| latest(samples, pid)).map(Row::percent).sum())
}

/// Divides `percent` among the tenant's processes in proportion to their samples, or equally if they have none.
/// Returns one sample for each process whose part is not zero.
pub fn apportion<R: Row>(samples: &[R], own: &[u32], percent: u32) -> Vec<R> {
    let Some(newest) = samples.iter().map(|row| row.timestamp_us()).max() else { return Vec::new() };
    let total = total_weight(samples, own);
    let row_of = |&pid: &u32| {
        let (part, whole) = if total > 0 { (weight(samples, pid), total) } else { (1, own.len() as u32) };
        latest(samples, pid).unwrap_or_default().with(pid, newest, (percent * part + whole / 2) / whole)
    };
    own.iter().map(row_of).filter(|row| row.percent() > 0).collect()
}

/// Returns the sum of one process's samples.
fn weight(samples: &[impl Row], pid: u32) -> u32 {
    samples.iter().filter(|row| row.pid() == pid).map(|row| row.percent()).sum()
}

fn total_weight(samples: &[impl Row], pids: &[u32]) -> u32 {
    pids.iter().map(|&pid| weight(samples, pid)).sum()
}

fn latest<R: Row>(samples: &[R], pid: u32) -> Option<R> {
    samples.iter().copied().filter(|row| row.pid() == pid).max_by_key(|row| row.timestamp_us())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples(rows: &[(u32, u64, u32)]) -> Vec<Sample> {
        rows.iter().map(|&(pid, at, percent)| Sample::default().with(pid, at, percent)).collect()
    }

    #[test]
    fn samples_of_each_process_are_shown_unchanged() {
        let both = samples(&[(1, 9, 20), (2, 9, 50)]);
        assert_eq!([1, 2, 3].map(|pid| own_percent(&both, &[pid], 70)), [20, 50, 0]);
        assert_eq!(own_percent(&both[..1], &[1], 70), 20);
    }

    #[test]
    fn samples_that_name_one_process_are_shared_by_how_often_each_is_named() {
        let turns = samples(&[(2, 1, 80), (2, 2, 80), (2, 3, 80), (1, 4, 80)]);
        assert_eq!([&[1][..], &[2], &[1, 2]].map(|own| own_percent(&turns, own, 80)), [20, 60, 80]);
    }

    #[test]
    fn the_window_is_wide_only_beside_a_neighbour_that_has_run_lately() {
        let start = |at| window_start(&samples(&[(2, at, 80), (1, 5_000_000, 80)]), &[1]);
        assert_eq!([4_500_000, 3_000_000].map(start), [4_000_000, 4_900_000]);
    }

    #[test]
    fn a_known_percentage_replaces_the_samples_even_for_a_process_that_has_none() {
        let parts = |rows: Vec<Sample>| {
            Vec::from_iter(rows.into_iter().map(|row| (row.pid, row.timestamp_us, row.percent())))
        };
        let other = samples(&[(2, 1, 75), (2, 2, 75)]);
        assert_eq!(parts(apportion(&other, &[1], 20)), [(1, 2, 20)]);
        assert_eq!(parts(apportion(&other, &[2, 3], 50)), [(2, 2, 50)]);
        assert_eq!(parts(apportion(&other, &[1], 0)), []);
    }
}
