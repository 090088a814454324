//! The utilisation samples of a card's processes. `aliquot-simulator` computes them, and this module formats them.

use aliquot_simulator::abi::Out;

use crate::error::{Error, Result};
use crate::export::machine;
use crate::handle::Device;
use crate::process::MPS_SERVER_PID;
use crate::reply::{fill_rows, require_version, write_rows};

/// Mirrors `nvmlProcessUtilizationSample_t`.
#[repr(C)]
struct Sample {
    pid: u32,
    timestamp_us: u64,
    compute_percent: u32,
    memory_encoder_decoder_percent: [u32; 3],
}

/// Mirrors `nvmlProcessUtilizationInfo_v1_t`.
#[repr(C)]
struct WideSample {
    timestamp_us: u64,
    pid: u32,
    compute_percent: u32,
    other_percents: [u32; 5],
}

/// Mirrors `nvmlProcessesUtilizationInfo_v1_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct SampleList {
    version: u32,
    count: u32,
    after_us: u64,
    rows: Out<WideSample>,
}

/// Returns a sample for each process that has been busy since `after_us`. NVML fails if there is none.
fn samples(device: Device, after_us: u64) -> Result<Vec<Sample>> {
    let (card, machine) = (device.card()?, machine()?);
    let (settings, mut session) = (machine.settings(), machine.session());
    session.call_for_samples(card);
    if !settings.has_samples() {
        return Err(Error::NotSupported);
    }
    let samples = session.report(card).processes.into_iter().filter_map(|process| {
        let sample = session.sample(card, process.host_pid, after_us)?;
        Some(Sample {
            pid: if settings.mps { MPS_SERVER_PID } else { process.sampled_pid(settings.pids) },
            timestamp_us: sample.timestamp_us,
            compute_percent: sample.percent,
            memory_encoder_decoder_percent: [0; 3],
        })
    });
    let samples: Vec<_> = samples.collect();
    if samples.is_empty() { Err(Error::NotFound) } else { Ok(samples) }
}

exports! {
    fn nvmlDeviceGetProcessUtilization (device: Device, rows: Out<Sample>, count: Out<u32>, after_us: u64) {
        write_rows(samples(device, after_us)?, count, rows)
    }

    fn nvmlDeviceGetProcessesUtilizationInfo (device: Device, list: Out<SampleList>) {
        let mut asked = list.get()?;
        require_version::<SampleList>(asked.version, 1)?;
        let widen = |Sample { pid, timestamp_us, compute_percent, .. }| {
            WideSample { timestamp_us, pid, compute_percent, other_percents: [0; 5] }
        };
        let rows = samples(device, asked.after_us)?.into_iter().map(widen);
        let outcome = fill_rows(rows, &mut asked.count, asked.rows);
        list.set(asked)?;
        outcome
    }
}
