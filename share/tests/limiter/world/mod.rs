//! A discrete-event simulation of cards and programs, in which the programs launch through the real limiter.
//!
//! Time is simulated, so the results are exact, repeatable, and independent of the machine that runs the tests.
//! A [`Program`] describes a process. [`World`] runs a list of them on some [`Hardware`].

mod card;
mod context;
mod hardware;
mod nvml;
mod process;
mod program;
mod thread;

use std::cell::RefCell;
use std::sync::atomic::AtomicU64;

use aliquot_share::limiter::*;
use aliquot_share::time::*;
use card::Card;
pub use hardware::{Hardware, Pids, Samples};
use process::Process;
pub use program::{Load, Program};
use thread::Phase;

const START: Nanos = 1000 * SECOND;

pub struct World {
    hardware: Hardware,
    now: Nanos,
    pub cards: Vec<Card>,
    pub processes: Vec<Process>,
    pub nvml_calls: u64,
    random: fastrand::Rng,
}

impl World {
    pub fn new(hardware: Hardware, programs: &[Program], seed: u64) -> Self {
        let buckets = Vec::from_iter(programs.iter().map(|_| AtomicU64::new(0))).leak();
        let mut random = fastrand::Rng::with_seed(seed);
        let start = |(index, program): (usize, &Program)| {
            let bucket = &buckets[program.tenant.unwrap_or(index)];
            Process::new(
                program.clone(),
                bucket,
                START + program.starts + random.u64(..5 * MILLISECOND),
                random.fork(),
            )
        };
        let processes = programs.iter().enumerate().map(start).collect();
        let cards =
            (0..=programs.iter().map(|it| it.card).max().unwrap()).map(|index| Card::new(index, START));
        Self { hardware, now: START, cards: cards.collect(), processes, nvml_calls: 0, random }
    }

    /// Runs for `span`, and returns the work that each process did as a percentage of that time.
    pub fn run(&mut self, span: Nanos) -> Vec<f64> {
        let (before, until) =
            (Vec::from_iter(self.processes.iter().map(|it| it.context.work_done())), self.now + span);
        while self.now < until {
            for index in 0..self.processes.len() {
                while let Some(thread) = self.processes[index].runnable_thread(self.now) {
                    self.step(index, thread);
                }
                self.tick(index);
            }
            let next = self.processes.iter().map(|it| it.next_wake()).fold(until, Nanos::min);
            let events =
                self.cards.iter_mut().map(|card| card.plan(self.now, &self.hardware, &self.processes));
            let next = events.fold(next, Nanos::min);
            for card in &mut self.cards {
                card.run(self.now, next, &self.hardware, &mut self.processes);
            }
            self.now = next;
        }
        let done = self.processes.iter().zip(before).map(|(it, before)| it.context.work_done() - before);
        done.map(|done| 100.0 * done as f64 / span as f64).collect()
    }

    /// Returns how late a sleep ends. One in a hundred is up to a millisecond late.
    fn oversleep(&mut self) -> Nanos {
        let most = if self.random.u8(..100) == 0 { MILLISECOND } else { 30 * MICROSECOND };
        50 * MICROSECOND + self.random.u64(..most)
    }

    fn tick(&mut self, index: usize) {
        if let Some(limiter) =
            self.processes[index].limiter.filter(|_| self.processes[index].next_tick <= self.now)
        {
            let sleep = limiter.tick(&self.host(index));
            self.processes[index].next_tick = self.now + sleep + self.oversleep();
        }
    }

    /// Lets a thread do its next thing.
    fn step(&mut self, index: usize, thread: usize) {
        let (now, hardware, process) = (self.now, self.hardware, &mut self.processes[index]);
        match process.threads[thread].phase {
            Phase::Calling => process.call(thread, now, &hardware),
            Phase::Asking(request) => self.ask(index, thread, request),
            Phase::Starting(id) => process.start_timing(thread, now, id, &hardware),
            Phase::Launching(timing) => self.launch(index, thread, timing),
            Phase::Ending { id, launched } => process.end_timing(thread, now, id, launched, &hardware),
            Phase::QueueFull(_) => process.threads[thread].sleep_until(now, Phase::Calling),
            Phase::Synchronizing => {
                process.synchronize(thread, now);
                if let Some(limiter) = process.limiter.filter(|limiter| limiter.is_awaited()) {
                    let spent = process.threads[thread].budget.take_spent().1;
                    let awaited = if process.threads.len() == 1 { Awaited::Context } else { Awaited::Stream };
                    limiter.note_synchronized(&self.host(index), spent, awaited);
                }
            }
        }
    }

    fn ask(&mut self, index: usize, thread: usize, mut request: Request) {
        let (now, hardware) = (self.now, self.hardware);
        let (limiter, recalls) = (self.processes[index].limiter.unwrap(), self.processes[index].recalls);
        match limiter.admit(&self.host(index), &mut request) {
            Step::Go(admission) => self.processes[index].go(thread, now, admission, recalls, &hardware),
            Step::Wait { length, reason, marker } => {
                marker.into_iter().for_each(|id| self.processes[index].mark(thread, now, id, &hardware));
                self.processes[index].throttled += if reason.is_throttle() { length } else { 0 };
                // The shim spins instead of sleeping while it keeps the queue short.
                let late = if reason == Reason::Queue { MICROSECOND } else { self.oversleep() };
                self.processes[index].threads[thread]
                    .sleep_until(now + length + late, Phase::Asking(request));
            }
        }
    }

    /// Queues a call's work. Of two kernels that wait for each other, the first spins and the second releases it.
    fn launch(&mut self, index: usize, thread: usize, timing: Option<TimingId>) {
        let process = &self.processes[index];
        let peer = process.program.peer.filter(|_| process.threads[thread].launch().is_some());
        let must_spin = peer.is_some_and(|peer| self.processes[peer].submitted <= process.submitted);
        let length = self.processes[index].launch(thread, self.now, timing, must_spin, &self.hardware);
        if let Some(peer) = peer.filter(|_| !must_spin) {
            self.processes[peer].context.release(length);
        }
    }

    fn host(&mut self, index: usize) -> SimulatedHost<'_> {
        SimulatedHost(RefCell::new(self), index)
    }
}

/// The world as the limiter of the process with this index sees it.
struct SimulatedHost<'a>(RefCell<&'a mut World>, usize);

impl Host for SimulatedHost<'_> {
    fn now(&self) -> Nanos {
        self.0.borrow().now
    }

    fn recall_budgets(&self) {
        self.0.borrow_mut().processes[self.1].recalls += 1;
    }

    fn finished_timings(&self) -> Option<Vec<(TimingId, Option<Ran>)>> {
        let now = self.now();
        Some(self.0.borrow_mut().processes[self.1].context.finished_timings(now))
    }

    fn peers(&self, _rescan: bool) -> Vec<Peer> {
        let world = self.0.borrow();
        let own = &world.processes[self.1].program;
        let is_seen = |&(index, other): &(usize, &Process)| {
            let is_sibling = own.tenant.is_some() && own.tenant == other.program.tenant;
            index != self.1 && other.program.card == own.card && (world.hardware.has_board || is_sibling)
        };
        world
            .processes
            .iter()
            .enumerate()
            .filter(is_seen)
            .filter_map(|(_, it)| it.file.read(world.now))
            .collect()
    }

    fn read_card(&self, _managed: usize) -> CardReading {
        let world = &mut **self.0.borrow_mut();
        world.nvml_calls += 1;
        nvml::read(world.now, &world.hardware, &world.cards, &mut world.processes, self.1)
    }

    fn identity(&self) -> Option<Identity> {
        Some(nvml::identity(&self.0.borrow().hardware, self.1))
    }

    fn is_collective(&self, _code: usize) -> bool {
        self.0.borrow().processes[self.1].program.is_named_collective
    }
}
