//! Asks NVML how busy a card is, and which processes are using it. The limiter uses each reading to correct its
//! estimates, and to detect unmanaged processes, which have no activity record on the board.

use std::time::SystemTime;

use aliquot_share::Bytes;
use aliquot_share::limiter::CardReading;
use aliquot_share::limiter::tuning::NVML_MEMORY;
use aliquot_share::time::{MILLISECOND, Nanos};

use crate::base::clock;
use crate::base::driver::{cuda, nvml};
use crate::base::status::Status;

/// The driver itself may hold this much beyond the processes that NVML lists. Any context is larger, so more than
/// this shows that a process is hidden from the list.
const DRIVER_OVERHEAD: Bytes = Bytes::from_mib(64);

/// The wall clock has stepped if it has moved this much against the monotonic clock between two readings.
const SMALLEST_STEP: Nanos = 50 * MILLISECOND;

/// Remembers which of a card's utilisation samples have been read.
#[derive(Default)]
pub struct CardReader {
    /// The timestamp of the newest sample, if the last reading asked for samples.
    newest_us: Option<u64>,
    /// When `newest_us` last changed.
    advanced_at: Nanos,
    /// How far the wall clock was ahead of the monotonic clock at the last reading.
    wall_offset: Nanos,
    /// Whether the driver has said that it does not support samples.
    has_no_samples: bool,
}

impl CardReader {
    /// Reads a card. `managed` is the number of processes that have an activity record and a context on it,
    /// including this one.
    pub fn read(&mut self, device: cuda::Device, nvml: nvml::Device, managed: usize) -> CardReading {
        let rows = nvml.memory_by_process().ok().filter(|rows| !rows.is_empty());
        // CUDA's total leaves out what the driver reserves, which old versions of NVML count as used.
        let in_use = |memory: nvml::Memory| {
            device.total_memory().map_or(memory.used, |total| total.0.saturating_sub(memory.free))
        };
        let has_hidden = rows.as_ref().zip(nvml.memory().ok()).is_some_and(|(rows, memory)| {
            in_use(memory) > rows.iter().fold(DRIVER_OVERHEAD.0, |sum, (_, held)| sum.saturating_add(held.0))
        });
        let listed = rows.map(|rows| rows.len());

        // Reading samples stalls every process's allocations, so it is done only if a process may be unmanaged.
        let sampled = if listed.is_some_and(|listed| listed <= managed) && !has_hidden {
            self.newest_us = None;
            Some(Vec::new())
        } else {
            self.busy_pids(nvml)
        };
        CardReading { utilisation: nvml.utilisation().ok(), sampled, listed, has_hidden }
    }

    fn has_wall_clock_stepped(&mut self) -> bool {
        let wall_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as Nanos;
        let offset = wall_time.wrapping_sub(clock::now());
        std::mem::replace(&mut self.wall_offset, offset).abs_diff(offset) > SMALLEST_STEP
    }

    /// Returns the PID of each new sample that shows work, or `None` if NVML gives no samples.
    fn busy_pids(&mut self, nvml: nvml::Device) -> Option<Vec<u32>> {
        // The timestamps usually come from the wall clock. After a step, new samples would look old or old ones new, so
        // start again. Do so too if the timestamps stop advancing for any other reason.
        if self.has_wall_clock_stepped() || clock::now() > self.advanced_at + NVML_MEMORY {
            self.newest_us = None;
        }
        if self.has_no_samples {
            return None;
        }
        let seen_us = self.newest_us;
        let samples = nvml.samples(seen_us.unwrap_or(0));
        self.has_no_samples =
            matches!(samples, Err(Status::NVML_NOT_SUPPORTED | Status::NVML_FUNCTION_NOT_FOUND));
        let samples = samples.ok()?;
        self.newest_us = samples.iter().map(|sample| sample.timestamp_us).chain(seen_us).max().or(Some(0));
        if self.newest_us != seen_us {
            self.advanced_at = clock::now();
        }
        // The first query may return old samples, so it only establishes where the new ones begin.
        let is_new = |sample: &nvml::Sample| seen_us.is_some_and(|seen_us| sample.timestamp_us > seen_us);
        let busy = samples.iter().filter(|sample| is_new(sample) && sample.compute_percent > 0);
        Some(busy.map(|sample| sample.pid).collect())
    }
}
