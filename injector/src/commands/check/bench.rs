//! The card under test: workers on it, and the driver's figures for them from outside the shim.

use std::ffi::OsStr;
use std::ops::{Deref, DerefMut};
use std::thread::sleep;
use std::time::{Duration, Instant};

use aliquot_share::Bytes;
use anyhow::{Result, bail, ensure};
use nvml_wrapper::Device;
use nvml_wrapper::enums::device::UsedGpuMemory;

use super::report::{Finding, Verdict, found, skipped_as_busy};
use crate::worker::{Request, Route, Worker};

const LEAST_ROOM: Bytes = Bytes::from_mib(512);
/// Longer than NVML's longest period, so that the check's own last work has left the figure.
const WAIT_FOR_IDLE: Duration = Duration::from_millis(2500);
const IDLE_PERCENT: u32 = 5;
const ATTEMPTS_TO_START: usize = 8;

pub struct Bench<'a> {
    pub device: Device<'a>,
    pub uuid: String,

    /// What a worker holds when it has just started.
    pub context: Bytes,
    /// The rounds of the kernel that take one second.
    rounds_per_second: f64,
    applies_shares: bool,
}

/// A worker on the card under test.
pub struct Tenant {
    worker: Worker,
    /// Its PID in NVML's list, if it is there.
    pub listed_pid: Option<u32>,
    card_used_before: u64,
}

impl<'a> Bench<'a> {
    pub fn new(device: Device<'a>, applies_shares: bool) -> Result<Self> {
        ensure!(
            !device.mig_mode().is_ok_and(|mode| mode.current != 0),
            "it is in MIG mode, which aliquot does not share"
        );
        let (uuid, free) = (device.uuid()?, Bytes(device.memory_info()?.free));
        let mut bench = Self { device, uuid, context: Bytes(0), rounds_per_second: 0.0, applies_shares };

        let mut first = bench.bare()?;
        bench.context = bench.held_by(&first)?;
        // Four tenants at once, or one with further contexts and no limit.
        let needed = Bytes(4 * bench.context.0 + 2 * LEAST_ROOM.0);
        ensure!(
            free >= needed,
            "the check needs {} MiB of the card, and only {} MiB are free",
            needed.mib(),
            free.mib()
        );

        bench.rounds_per_second = first.ask(&Request::Calibrate)?;
        Ok(bench)
    }

    /// A worker with no shim.
    pub fn bare(&self) -> Result<Tenant> {
        self.start(&[], Route::GetProcAddress)
    }

    /// A worker under `aliquot run FLAGS`.
    pub fn start(&self, flags: &[&str], route: Route) -> Result<Tenant> {
        let variables = [
            ("CUDA_VISIBLE_DEVICES", self.uuid.as_str()),
            // A module then takes its memory in the call that loads it.
            ("CUDA_MODULE_DATA_LOADING", "EAGER"),
            ("CUDA_CACHE_DISABLE", "1"),
        ];
        let variables = variables.map(|(name, value)| (name, OsStr::new(value)));
        let flags = if self.applies_shares { flags } else { &[] };
        for _ in 0..ATTEMPTS_TO_START {
            let (before, card_used_before) = (self.processes(), self.device.memory_info()?.used);
            let worker = Worker::start(flags, &variables, route)?;
            let mut newcomers: Vec<_> = self.processes().into_iter().map(|(pid, _)| pid).collect();
            newcomers.retain(|pid| before.iter().all(|(earlier, _)| earlier != pid));
            if newcomers.contains(&worker.pid()) {
                newcomers = vec![worker.pid()];
            }
            if newcomers.len() <= 1 {
                return Ok(Tenant { worker, listed_pid: newcomers.pop(), card_used_before });
            }
            sleep(Duration::from_millis(fastrand::u64(..300)));
        }
        bail!(
            "other processes keep starting on the card, so NVML's figure for a worker cannot be told from theirs"
        )
    }

    /// The same with its kernel compiled, so that several can start their work together.
    pub fn ready(&self, flags: &[&str]) -> Result<Tenant> {
        let mut tenant = self.start(flags, Route::GetProcAddress)?;
        tenant.ask::<f64>(&Request::TimeKernel { rounds: 0 })?;
        Ok(tenant)
    }

    /// A miss beside other work says nothing of the shim.
    pub fn allow_for_other_work(&self, own: usize, finding: Finding) -> Result<Finding> {
        match finding.verdict {
            Verdict::Fail if self.is_busy(own) => skipped_as_busy(),
            Verdict::Fail if self.strangers(own) > 0 => {
                found(finding.measured + ", but other processes are on the card", false)
            }
            _ => Ok(finding),
        }
    }

    /// Whether other work keeps the card busy. The caller's `own` workers on it must be at rest.
    pub fn is_busy(&self, own: usize) -> bool {
        let began = Instant::now();
        loop {
            match self.device.utilization_rates() {
                Err(_) => return self.strangers(own) > 0,
                Ok(rates) if rates.gpu <= IDLE_PERCENT => return false,
                Ok(_) if began.elapsed() > WAIT_FOR_IDLE => return true,
                Ok(_) => sleep(Duration::from_millis(50)),
            }
        }
    }

    /// How many processes are on the card beside the caller's `own` workers.
    pub fn strangers(&self, own: usize) -> usize {
        self.processes().len().saturating_sub(own)
    }

    /// The driver's figure for a tenant, or without one, how much fuller the card is than before it.
    pub fn held_by(&self, tenant: &Tenant) -> Result<Bytes> {
        match self.processes().into_iter().find(|(pid, _)| Some(*pid) == tenant.listed_pid) {
            Some((_, bytes)) => Ok(Bytes(bytes)),
            None => Ok(Bytes(self.device.memory_info()?.used.saturating_sub(tenant.card_used_before))),
        }
    }

    /// The processes for which NVML has a figure.
    pub fn processes(&self) -> Vec<(u32, u64)> {
        // Version 2 first: early 535 drivers gave version 3 longer rows.
        let processes =
            self.device.running_compute_processes_v2().or_else(|_| self.device.running_compute_processes());
        let processes = processes.unwrap_or_default().into_iter();
        let figure = |memory| if let UsedGpuMemory::Used(bytes) = memory { Some(bytes) } else { None };
        processes.filter_map(|process| Some((process.pid, figure(process.used_gpu_memory)?))).collect()
    }

    /// The memory share that tenants get. It has room for a second context.
    pub fn cap(&self) -> Bytes {
        Bytes::from_mib(self.context.mib() + LEAST_ROOM.mib().max(self.context.mib() * 3 / 2))
    }

    /// The rounds for which the kernel runs this long.
    pub fn rounds(&self, milliseconds: f64) -> u64 {
        (self.rounds_per_second * milliseconds / 1e3) as u64
    }
}

impl Deref for Tenant {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        &self.worker
    }
}

impl DerefMut for Tenant {
    fn deref_mut(&mut self) -> &mut Worker {
        &mut self.worker
    }
}
