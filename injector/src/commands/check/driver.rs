//! Checks what the shim assumes about the driver, and notes the ways in which drivers are known to differ. The
//! workers here run without the shim.

use std::io;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessUtilizationSample;

use super::finding::{Finding, Verdict, copy_error, measured, skipped_as_busy};
use super::harness::{Harness, Tenant};
use super::report::Report;
use crate::host::embedded;
use crate::worker::{Batch, Filled, MemoryKind, Request};

const PAGE: u64 = 2 << 20;

/// Holds a worker and its neighbour. All rows use the same two, because a worker starts slowly on a real card.
type Pair = [Tenant; 2];

pub fn check(harness: &Harness, report: &mut Report) -> io::Result<()> {
    type Measure = fn(&Harness, &mut Pair) -> Result<Finding>;
    let rows: [(&str, &str, Measure); 8] = [
        ("cuGetProcAddress after cuInit", "hooked exports", look_ups),
        ("NVML's PIDs", "own or the host's", pids),
        ("per-process samples", "any period", samples),
        ("samples beside a neighbour", "any", samples_under_contention),
        ("events beside a neighbour", "either", event_intervals),
        ("a context", "any size", |harness, _| {
            measured(format!("{} MiB", harness.context.mib()), Verdict::Note)
        }),
        ("page rounding", "at most 4 and 2 MiB", pages),
        // This row comes last, because it may crash the worker if the assumption is wrong.
        ("NVML's private process table", "as the public list", private_table),
    ];
    let mut pair = harness.start_unlimited().and_then(|first| Ok([first, harness.start_unlimited()?]));
    for (name, asked, measure) in rows {
        report.add(name, asked, copy_error(pair.as_mut()).and_then(|pair| measure(harness, pair)))?;
    }
    Ok(())
}

/// Checks that `cuGetProcAddress` returns only the addresses of exports. The shim recognises the functions that it
/// hooks by those addresses.
fn look_ups(_: &Harness, [tenant, _]: &mut Pair) -> Result<Finding> {
    let hooks = embedded::exports(embedded::SHIM)
        .into_iter()
        .filter(|name| name.starts_with("cu"))
        .map(str::to_owned)
        .collect();
    let (answered, unexpected): (usize, Vec<String>) = tenant.ask(&Request::LookUp(hooks))?;
    if unexpected.is_empty() {
        return measured(format!("all of {answered} answers"), answered > 0);
    }
    measured(format!("not for {}", unexpected.join(", ")), false)
}

/// Checks that NVML lists a new process, and reports which PID it uses for that process.
fn pids(_: &Harness, [tenant, _]: &mut Pair) -> Result<Finding> {
    match tenant.listed_pid {
        Some(pid) => measured(if pid == tenant.pid() { "the caller's own" } else { "the host's" }, true),
        None => measured("no figure for a new process", false),
    }
}

/// Makes a worker run kernels for this long. The caller must receive its answer afterwards.
fn keep_busy(harness: &Harness, tenant: &mut Tenant, measuring: Duration) -> Result<()> {
    tenant.load_kernel()?;
    let batch = Batch { rounds: harness.rounds(5.0), kernels: 2, as_graph: false };
    tenant.send(&Request::Throughput { batch, warm_up: Duration::ZERO, measuring })
}

/// Keeps these workers busy, and returns NVML's samples from that time. The first period is left out, because the
/// work fills only a part of it. The samples are not filtered by PID, because some drivers use different PIDs in
/// samples and in lists.
fn watch_samples(harness: &Harness, tenants: &mut [Tenant]) -> Result<Vec<ProcessUtilizationSample>> {
    const WATCHING: Duration = Duration::from_millis(3200);
    let mut seen_us = SystemTime::UNIX_EPOCH.elapsed()?.as_micros() as u64;
    if let Err(NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_)) =
        harness.device.process_utilization_stats(seen_us)
    {
        return Ok(Vec::new());
    }
    tenants.iter_mut().try_for_each(|tenant| keep_busy(harness, tenant, WATCHING))?;
    let (began, mut samples) = (Instant::now(), Vec::new());
    while began.elapsed() < WATCHING {
        let fresh = harness.device.process_utilization_stats(seen_us).unwrap_or_default();
        seen_us = fresh.iter().map(|sample| sample.timestamp).fold(seen_us, u64::max);
        samples.extend(fresh.into_iter().filter(|sample| sample.sm_util > 0));
        std::thread::sleep(Duration::from_millis(20));
    }
    tenants.iter_mut().try_for_each(|tenant| tenant.receive::<f64>().map(drop))?;
    samples.sort_by_key(|sample| sample.timestamp);
    let first = samples.first().map(|sample| sample.timestamp);
    samples.retain(|sample| Some(sample.timestamp) != first);
    Ok(samples)
}

fn median_percent(samples: &[ProcessUtilizationSample]) -> Option<u32> {
    let mut percents: Vec<_> = samples.iter().map(|sample| sample.sm_util).collect();
    percents.sort_unstable();
    percents.get(percents.len() / 2).copied()
}

/// Reports how often NVML samples a process, and what it says of one that is always busy.
fn samples(harness: &Harness, pair: &mut Pair) -> Result<Finding> {
    if harness.is_busy(2) {
        return skipped_as_busy();
    }
    let samples = watch_samples(harness, &mut pair[..1])?;
    let periods = samples.windows(2).map(|two| two[1].timestamp - two[0].timestamp);
    let Some((period_us, percent)) = periods.filter(|&period| period > 0).min().zip(median_percent(&samples))
    else {
        return measured("none in 3 s", Verdict::Note);
    };
    let is_listed = samples.iter().any(|sample| Some(sample.pid) == pair[0].listed_pid);
    let remark = if is_listed { "" } else { ", under a PID that is not in the list" };
    measured(
        format!("every {} ms, {percent}% when flat out{remark}", (period_us + 500) / 1000),
        Verdict::Note,
    )
}

/// Reports what NVML's samples say of two busy workers. Each has at most half of the card, so a sample well above 50%
/// is really the whole card's utilisation.
fn samples_under_contention(harness: &Harness, pair: &mut Pair) -> Result<Finding> {
    if harness.is_busy(2) {
        return skipped_as_busy();
    }
    let meaning = match median_percent(&watch_samples(harness, pair)?) {
        None => "missing".into(),
        Some(percent @ 75..) => format!("name one process: {percent}% for half of the card"),
        Some(percent) => format!("true: {percent}% for half of the card"),
    };
    measured(meaning, Verdict::Note)
}

/// Reports whether the time between two events includes the time slices of a neighbour.
fn event_intervals(harness: &Harness, [tenant, neighbour]: &mut Pair) -> Result<Finding> {
    if harness.is_busy(2) {
        return skipped_as_busy();
    }
    let timing = Request::TimeKernel { rounds: harness.rounds(50.0) };
    let alone = tenant.ask::<f64>(&timing)?.min(tenant.ask(&timing)?);
    keep_busy(harness, neighbour, Duration::from_millis(700))?;
    let mut beside = 0.0;
    for _ in 0..4 {
        beside = tenant.ask::<f64>(&timing)?.max(beside);
    }
    neighbour.receive::<f64>()?;
    let meaning = if beside > 1.3 * alone { "include" } else { "leave out" };
    measured(format!("{meaning} its slices: {:.0} ms for {:.0}", beside * 1e3, alone * 1e3), Verdict::Note)
}

/// Checks how the driver rounds allocations. The shim reserves whole pages for a large allocation, and expects small
/// ones to share a page.
fn pages(harness: &Harness, [tenant, _]: &mut Pair) -> Result<Finding> {
    let mut growth = |piece, most| -> Result<u64> {
        let before = harness.held_by(tenant)?;
        tenant.ask::<Filled>(&Request::Fill { kind: MemoryKind::Linear, piece, most })?;
        Ok(harness.held_by(tenant)?.0.saturating_sub(before.0))
    };
    let (large, small) = (growth(PAGE + 1, PAGE)?, growth(4096, PAGE / 4)?);
    let text = format!("{} MiB for 2 MiB + 1, {} MiB for 128 × 4 KiB", large >> 20, small >> 20);
    measured(text, (PAGE..=2 * PAGE).contains(&large) && small <= PAGE)
}

/// Checks that NVML's private process list agrees with its public one. Two processes are needed to reveal a wrong row
/// size.
fn private_table(harness: &Harness, tenants: &mut Pair) -> Result<Finding> {
    let private: Vec<(u32, u64)> = tenants[0].ask(&Request::PrivateProcessList(harness.uuid.clone()))?;
    let mut agreeing = 0;
    for tenant in tenants {
        let pid = tenant.listed_pid.context("the public list has no figure to compare")?;
        agreeing += usize::from(private.contains(&(pid, harness.held_by(tenant)?.0)));
    }
    measured(format!("{agreeing} of 2 processes agree"), agreeing == 2)
}
