//! Keeps a process's figures over time, and averages them into as many steps as a plot has room for.

use aliquot_share::limiter::tuning::NVML_PERIOD;
use aliquot_share::time::Nanos;

/// Holds entries of `(at, length, percent)`. Each percentage applies to the `length` of time that ends at `at`.
type Series = Vec<(Nanos, Nanos, f32)>;

/// Holds a series for each figure that is plotted.
#[derive(Default)]
pub struct Timeline {
    charged: Series,
    asked: Series,
    utilisation: Series,
    waiting: Series,
}

/// Holds percentages from 0 to 100, for equal steps of time. A step with no figure is `None`.
pub struct Curves {
    pub charged: Vec<Option<f64>>,
    pub asked: Vec<Option<f64>>,
    pub utilisation: Vec<Option<f64>>,
    pub waiting: Vec<Option<f64>>,
}

impl Timeline {
    pub fn add_snapshot(
        &mut self,
        at: Nanos,
        length: Nanos,
        charged: i64,
        asked: Option<f64>,
        utilisation: Option<f64>,
    ) {
        if length > 0 {
            self.charged.push((at, length, 100.0 * charged as f32 / length as f32));
            self.asked.extend(asked.map(|percent| (at, length, percent as f32)));
            self.utilisation.extend(utilisation.map(|percent| (at, length, percent as f32)));
        }
    }

    pub fn add_wait(&mut self, at: Nanos, length: Nanos) {
        self.waiting.push((at, length, 100.0));
    }

    /// Divides the time from `first` to `last` into equal steps, and averages each figure in each step. A step is
    /// never shorter than the time between snapshots, unless the whole trace is.
    pub fn curves(&self, (first, last): (Nanos, Nanos), max_steps: usize) -> Curves {
        let steps = ((last - first) / NVML_PERIOD).clamp(1, max_steps as u64) as usize;
        let width = (last - first).max(1) as f64 / steps as f64;
        // For each step, this returns two sums over the entries that overlap it: of each entry's percentage times
        // the fraction of the step that it covers, and of those fractions alone.
        let spread = |series: &Series| {
            let mut sums = vec![(0.0, 0.0); steps];
            for &(at, length, percent) in series {
                let [from, to] =
                    [at.saturating_sub(length), at].map(|time| time.saturating_sub(first) as f64 / width);
                for (step, (sum, covered)) in sums.iter_mut().enumerate().skip(from as usize) {
                    let fraction = to.min(step as f64 + 1.0) - from.max(step as f64);
                    if fraction <= 0.0 {
                        break;
                    }
                    *sum += f64::from(percent) * fraction;
                    *covered += fraction;
                }
            }
            sums.into_iter()
        };
        let mean = |(sum, covered): (f64, f64)| (covered > 0.0).then(|| (sum / covered).clamp(0.0, 100.0));
        Curves {
            charged: spread(&self.charged).map(mean).collect(),
            asked: spread(&self.asked).map(mean).collect(),
            utilisation: spread(&self.utilisation).map(mean).collect(),
            // The sum can exceed 100, because several threads may wait at once.
            waiting: spread(&self.waiting).map(|(sum, _)| Some(sum.min(100.0))).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use aliquot_share::time::{MILLISECOND, SECOND};

    use super::*;

    #[test]
    fn a_wait_is_spread_over_the_steps_that_it_lasted_and_an_idle_step_has_no_figure() {
        let mut timeline = Timeline::default();
        timeline.add_snapshot(11 * SECOND, SECOND, 250 * MILLISECOND as i64, None, Some(80.0));
        timeline.add_wait(12_250 * MILLISECOND, 1750 * MILLISECOND);
        let curves = timeline.curves((10 * SECOND, 14 * SECOND), 4);
        assert_eq!(curves.waiting, [50.0, 100.0, 25.0, 0.0].map(Some));
        assert_eq!(curves.charged, [Some(25.0), None, None, None]);
        assert_eq!(curves.utilisation, [Some(80.0), None, None, None]);
    }
}
