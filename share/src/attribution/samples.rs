//! Turns NVML's per-process utilisation samples into each process's busy time. The `meter` uses the result as a
//! weight, and the agent's watchdog checks it against the share.
//!
//! Drivers differ in what a sample means. On some, it is the busy time of the process that it
//! names. On others it is the whole card's busy time, under the PID of whichever process was
//! running at that instant, and the same process can be named many times in a row. The reader
//! assumes the second kind until it sees proof of the first.

use std::collections::BTreeSet;

/// Two samples that divide one period add up to at most this percentage, because each may be rounded up.
const MAX_SUM_OF_TWO_SAMPLES: u32 = 102;

/// Holds one of NVML's samples.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// The process that the sample names.
    pub pid: u32,
    /// The end of the sample's period, on NVML's clock.
    pub timestamp: u64,
    /// The busy percentage in that period.
    pub percent: u32,
}

/// Says how much of a card's time a process has used since the previous poll.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BusyTime {
    /// The fraction is between 0 and 1.
    pub fraction: f64,
    /// The fraction may include the time of this many processes. It is 1 if the time is
    /// certainly this process's.
    pub contributors: usize,
}

/// Reads one card's samples, from poll to poll.
#[derive(Default)]
pub struct SampleReader {
    newest_timestamp: u64,
    /// This is set once the driver has divided one period between two processes, which proves that each of
    /// its samples measures a single process.
    samples_are_per_process: bool,
}

impl SampleReader {
    /// Returns the samples that have not been read yet. `read` returns the driver's samples after a timestamp, or `None`
    /// if the driver has no such samples.
    ///
    /// The driver dates its samples by the wall clock. After that is set back, it has no sample that is newer than the
    /// last one read, although the card is busy. The reader then starts again from the driver's present time.
    pub fn fetch_new(
        &mut self,
        card_percent: Option<u32>,
        read: impl Fn(u64) -> Option<Vec<Sample>>,
    ) -> Option<Vec<Sample>> {
        let samples = read(self.newest_timestamp)?;
        if samples.is_empty() && card_percent > Some(0) {
            let newest = read(0).into_iter().flatten().map(|sample| sample.timestamp).max();
            self.newest_timestamp = self.newest_timestamp.min(newest.unwrap_or(u64::MAX));
        }
        Some(samples)
    }

    /// Reads one poll's samples, and returns a busy time for each of `pids`, in the same order.
    /// `card_percent` is the utilisation of the whole card, if NVML reports it.
    pub fn busy_times(
        &mut self,
        samples: &[Sample],
        pids: &[u32],
        card_percent: Option<u32>,
    ) -> Vec<BusyTime> {
        let fresh: Vec<_> =
            samples.iter().filter(|sample| sample.timestamp > self.newest_timestamp).collect();
        self.newest_timestamp =
            fresh.iter().map(|sample| sample.timestamp).fold(self.newest_timestamp, u64::max);
        if !self.samples_are_per_process {
            self.samples_are_per_process =
                fresh.iter().any(|a| fresh.iter().any(|b| divide_one_period(a, b)));
        }

        // With whole-card samples, a process that no sample names may still have been busy.
        let all_pids: BTreeSet<_> = fresh.iter().map(|sample| &sample.pid).chain(pids).collect();
        let contributors = if self.samples_are_per_process { 1 } else { all_pids.len() };
        let must_apportion =
            !self.samples_are_per_process && fresh.iter().any(|sample| sample.pid != fresh[0].pid);
        let sum_of_all: u32 = fresh.iter().map(|sample| sample.percent.min(100)).sum();

        let busy_time = |&pid: &u32| {
            let own = fresh.iter().filter(|sample| sample.pid == pid).map(|sample| sample.percent.min(100));
            let own_sum = f64::from(own.clone().sum::<u32>());
            let percent = match (must_apportion, card_percent) {
                (false, _) => own_sum / own.count().max(1) as f64,
                // A driver may return every period, only the latest, or an average. The ratios between the
                // processes mean the same in each case, so divide the card's utilisation in those ratios.
                (true, Some(card)) => f64::from(card.min(100)) * own_sum / f64::from(sum_of_all.max(1)),
                (true, None) => own_sum / fresh.len() as f64,
            };
            BusyTime { fraction: percent / 100.0, contributors }
        };
        pids.iter().map(busy_time).collect()
    }
}

/// Returns whether two samples give different parts of the same period to two processes.
fn divide_one_period(a: &Sample, b: &Sample) -> bool {
    let are_parts =
        a.percent.min(b.percent) > 0 && a.percent.saturating_add(b.percent) <= MAX_SUM_OF_TWO_SAMPLES;
    a.timestamp == b.timestamp && a.pid != b.pid && a.percent != b.percent && are_parts
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Builds samples from rows of a PID, a timestamp and a percentage.
    fn samples(rows: &[(u32, u64, u32)]) -> Vec<Sample> {
        rows.iter().map(|&(pid, timestamp, percent)| Sample { pid, timestamp, percent }).collect()
    }

    /// Returns each PID's fraction and number of contributors, when the card's utilisation is unknown.
    fn poll(reader: &mut SampleReader, rows: &[(u32, u64, u32)], pids: &[u32]) -> Vec<(f64, usize)> {
        let busy_times = reader.busy_times(&samples(rows), pids, None);
        busy_times.iter().map(|busy| (busy.fraction, busy.contributors)).collect()
    }

    #[test]
    fn a_lone_process_gets_the_mean_of_its_samples_and_no_sample_counts_twice() {
        let mut reader = SampleReader::default();
        let rows = [(1, 1, 40), (1, 2, 60)];
        assert_eq!(poll(&mut reader, &rows, &[1]), [(0.5, 1)]);
        assert_eq!(poll(&mut reader, &rows, &[1]), [(0.0, 1)]);
    }

    #[test]
    fn samples_that_all_name_one_process_may_include_a_neighbours_time() {
        let rows = [1, 2, 3, 4, 5, 6].map(|timestamp| (1, timestamp, 75));
        assert_eq!(poll(&mut SampleReader::default(), &rows, &[1, 2]), [(0.75, 2), (0.0, 2)]);
    }

    #[test]
    fn whole_card_samples_are_apportioned_even_if_one_process_has_exited() {
        let rows = [(1, 1, 100), (2, 2, 100), (1, 3, 100), (3, 4, 100)];
        assert_eq!(poll(&mut SampleReader::default(), &rows, &[1, 2]), [(0.5, 3), (0.25, 3)]);
    }

    #[test]
    fn the_cards_time_is_divided_alike_whether_samples_are_averaged_or_not() {
        let fractions = |rows: &[(u32, u64, u32)]| {
            let busy = SampleReader::default().busy_times(&samples(rows), &[1, 2], Some(80));
            [busy[0].fraction, busy[1].fraction]
        };
        assert_eq!(fractions(&[(1, 1, 80), (1, 2, 80), (2, 3, 80), (1, 4, 80)]), [0.6, 0.2]);
        assert_eq!(fractions(&[(2, 3, 20), (1, 4, 60)]), [0.6, 0.2]);
    }

    #[test]
    fn samples_count_as_per_process_once_the_driver_has_divided_a_period() {
        let mut reader = SampleReader::default();
        assert_eq!(poll(&mut reader, &[(1, 1, 40), (2, 1, 40)], &[1, 2]), [(0.2, 2); 2]);
        assert_eq!(poll(&mut reader, &[(1, 2, 100), (2, 2, 50)], &[1, 2]), [(0.5, 2), (0.25, 2)]);
        assert_eq!(poll(&mut reader, &[(1, 3, 50), (2, 3, 20)], &[1, 2]), [(0.5, 1), (0.2, 1)]);
        assert_eq!(poll(&mut reader, &[(1, 4, 90)], &[1, 2]), [(0.9, 1), (0.0, 1)]);
    }

    #[test]
    fn samples_are_read_again_soon_after_the_wall_clock_is_set_back() {
        let mut reader = SampleReader::default();
        let counts = [9000, 9000, 100, 101, 102].map(|timestamp| {
            let read = |since| {
                Some(Vec::from_iter((timestamp > since).then_some(Sample { pid: 1, timestamp, percent: 50 })))
            };
            let samples = reader.fetch_new(Some(50), read).unwrap();
            reader.busy_times(&samples, &[1], Some(50));
            samples.len()
        });
        assert_eq!(counts, [1, 0, 0, 1, 1]);
    }
}
