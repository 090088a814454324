//! A card that gives time slices in turn to the processes that have work, and loses time at each switch.

use aliquot_share::time::*;

use super::hardware::Hardware;
use super::process::Process;

/// What happened on the card during one of NVML's sampling periods.
#[derive(Default)]
pub struct Period {
    pub began: Nanos,
    pub busy: Nanos,
    /// One bit for each process that ran, and the index of the last to run.
    pub ran: u64,
    pub last: usize,
}

pub struct Card {
    index: usize,
    /// The process that has the card or had it last, and the start and end of its slice.
    holder: usize,
    runs_from: Nanos,
    runs_until: Nanos,
    is_busy: bool,
    /// The total time that the card has spent running processes or switching between them.
    pub busy: Nanos,
    pub periods: Vec<Period>,
}

impl Card {
    pub fn new(index: usize, now: Nanos) -> Self {
        let periods = vec![Period { began: now, ..Period::default() }];
        Self { index, holder: 0, runs_from: 0, runs_until: 0, is_busy: false, busy: 0, periods }
    }

    /// Decides who has the card from `now`. Returns when that may next change, or a blocked thread may wake.
    pub fn plan(&mut self, now: Nanos, hardware: &Hardware, processes: &[Process]) -> Nanos {
        let period_ends = self.periods.last().unwrap().began + hardware.sample_period;
        let has_work = |&index: &usize| {
            let Process { program, context, .. } = &processes[index];
            program.card == self.index && context.clock < context.end()
        };
        if !self.is_busy || now >= self.runs_until || !has_work(&self.holder) {
            let next =
                (1..=processes.len()).map(|step| (self.holder + step) % processes.len()).find(has_work);
            self.is_busy = next.is_some();
            let Some(next) = next else { return period_ends };
            self.runs_from = now + if next == self.holder { 0 } else { hardware.switch };
            (self.holder, self.runs_until) = (next, self.runs_from + hardware.slice);
        }
        let holder = &processes[self.holder];
        let left = holder.next_awaited_reading() - holder.context.clock;
        (self.runs_from.max(now) + left).min(self.runs_until).min(period_ends)
    }

    /// Runs the process that [`Self::plan`] chose.
    pub fn run(&mut self, from: Nanos, until: Nanos, hardware: &Hardware, processes: &mut [Process]) {
        let period = self.periods.last_mut().unwrap();
        if self.is_busy {
            let length = until.saturating_sub(from.max(self.runs_from));
            processes[self.holder].context.run(until - length, length);
            self.busy += until - from;
            period.busy += until - from;
            period.ran |= 1 << self.holder;
            period.last = self.holder;
        }
        if until >= period.began + hardware.sample_period {
            self.periods.push(Period { began: until, ..Period::default() });
        }
    }
}
