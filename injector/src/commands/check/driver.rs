//! What the shim assumes of the driver. Nothing here runs under the shim.

use std::io;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessUtilizationSample;

use super::bench::{Bench, Tenant};
use super::report::{Finding, Report, Verdict, again, found, skipped_as_busy};
use crate::host::embedded;
use crate::worker::{Batch, Filled, Kind, Request};

const PAGE: u64 = 2 << 20;

/// A worker and its neighbour. All rows use the same two, because a real card takes a while to start one.
type Pair = [Tenant; 2];

pub fn check(bench: &Bench, report: &mut Report) -> io::Result<()> {
    type Measure = fn(&Bench, &mut Pair) -> Result<Finding>;
    let rows: [(&str, &str, Measure); 8] = [
        ("cuGetProcAddress after cuInit", "hooked exports", look_ups),
        ("NVML's PIDs", "own or the host's", pids),
        ("per-process samples", "any period", samples),
        ("samples beside a neighbour", "any", samples_in_company),
        ("events beside a neighbour", "either", event_intervals),
        ("a context", "any size", |bench, _| found(format!("{} MiB", bench.context.mib()), Verdict::Note)),
        ("page rounding", "at most 4 and 2 MiB", pages),
        // Last, because a wrong guess there may crash the worker.
        ("NVML's private process table", "as the public list", private_table),
    ];
    let mut pair = bench.bare().and_then(|first| Ok([first, bench.bare()?]));
    for (name, asked, measure) in rows {
        report.add(name, asked, again(pair.as_mut()).and_then(|pair| measure(bench, pair)))?;
    }
    Ok(())
}

/// The shim swaps an answer only if it is the address of an export that it hooks.
fn look_ups(_: &Bench, [tenant, _]: &mut Pair) -> Result<Finding> {
    let hooks =
        embedded::exports(embedded::SHIM).filter(|name| name.starts_with("cu")).map(str::to_owned).collect();
    let (answered, strangers): (usize, Vec<String>) = tenant.ask(&Request::LookUp(hooks))?;
    if strangers.is_empty() {
        return found(format!("all of {answered} answers"), answered > 0);
    }
    found(format!("not for {}", strangers.join(", ")), false)
}

fn pids(_: &Bench, [tenant, _]: &mut Pair) -> Result<Finding> {
    match tenant.listed_pid {
        Some(pid) => found(if pid == tenant.pid() { "the caller's own" } else { "the host's" }, true),
        None => found("no figure for a new process", false),
    }
}

/// Keeps a worker busy for this long. It answers when it is done.
fn keep_busy(bench: &Bench, tenant: &mut Tenant, measuring: Duration) -> Result<()> {
    tenant.ask::<f64>(&Request::TimeKernel { rounds: 0 })?;
    let batch = Batch { rounds: bench.rounds(5.0), kernels: 2, as_graph: false };
    tenant.send(&Request::Work { batch, settling: Duration::ZERO, measuring })
}

/// NVML's samples while these workers run flat out, without the first period, which they only partly fill.
/// They are not picked by PID, since some drivers have other PIDs in samples than in lists.
fn watch_samples(bench: &Bench, tenants: &mut [Tenant]) -> Result<Vec<ProcessUtilizationSample>> {
    const WATCHING: Duration = Duration::from_millis(3200);
    let mut seen_us = SystemTime::UNIX_EPOCH.elapsed()?.as_micros() as u64;
    if let Err(NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_)) =
        bench.device.process_utilization_stats(seen_us)
    {
        return Ok(Vec::new());
    }
    tenants.iter_mut().try_for_each(|tenant| keep_busy(bench, tenant, WATCHING))?;
    let (began, mut samples) = (Instant::now(), Vec::new());
    while began.elapsed() < WATCHING {
        let fresh = bench.device.process_utilization_stats(seen_us).unwrap_or_default();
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

fn samples(bench: &Bench, pair: &mut Pair) -> Result<Finding> {
    if bench.is_busy(2) {
        return skipped_as_busy();
    }
    let samples = watch_samples(bench, &mut pair[..1])?;
    let periods = samples.windows(2).map(|two| two[1].timestamp - two[0].timestamp);
    let Some((period_us, percent)) = periods.filter(|&period| period > 0).min().zip(median_percent(&samples))
    else {
        return found("none in 3 s", Verdict::Note);
    };
    let is_listed = samples.iter().any(|sample| Some(sample.pid) == pair[0].listed_pid);
    let remark = if is_listed { "" } else { ", under a PID that is not in the list" };
    found(format!("every {} ms, {percent}% when flat out{remark}", (period_us + 500) / 1000), Verdict::Note)
}

/// Each of two flat-out workers has half of the card at most, so a sample well over that is the whole card's.
fn samples_in_company(bench: &Bench, pair: &mut Pair) -> Result<Finding> {
    if bench.is_busy(2) {
        return skipped_as_busy();
    }
    let meaning = match median_percent(&watch_samples(bench, pair)?) {
        None => "missing".into(),
        Some(percent @ 75..) => format!("name one process: {percent}% for half of the card"),
        Some(percent) => format!("true: {percent}% for half of the card"),
    };
    found(meaning, Verdict::Note)
}

fn event_intervals(bench: &Bench, [tenant, neighbour]: &mut Pair) -> Result<Finding> {
    if bench.is_busy(2) {
        return skipped_as_busy();
    }
    let timing = Request::TimeKernel { rounds: bench.rounds(50.0) };
    let alone = tenant.ask::<f64>(&timing)?.min(tenant.ask(&timing)?);
    keep_busy(bench, neighbour, Duration::from_millis(700))?;
    let mut beside = 0.0;
    for _ in 0..4 {
        beside = tenant.ask::<f64>(&timing)?.max(beside);
    }
    neighbour.receive::<f64>()?;
    let meaning = if beside > 1.3 * alone { "include" } else { "leave out" };
    found(format!("{meaning} its slices: {:.0} ms for {:.0}", beside * 1e3, alone * 1e3), Verdict::Note)
}

/// The shim reserves whole pages for a large allocation, and expects small ones to share them.
fn pages(bench: &Bench, [tenant, _]: &mut Pair) -> Result<Finding> {
    let mut growth = |piece, most| -> Result<u64> {
        let before = bench.held_by(tenant)?;
        tenant.ask::<Filled>(&Request::Fill { kind: Kind::Linear, piece, most })?;
        Ok(bench.held_by(tenant)?.0.saturating_sub(before.0))
    };
    let (large, small) = (growth(PAGE + 1, PAGE)?, growth(4096, PAGE / 4)?);
    let measured = format!("{} MiB for 2 MiB + 1, {} MiB for 128 × 4 KiB", large >> 20, small >> 20);
    found(measured, (PAGE..=2 * PAGE).contains(&large) && small <= PAGE)
}

/// With two processes on the card, a wrong row size shows too.
fn private_table(bench: &Bench, tenants: &mut Pair) -> Result<Finding> {
    let private: Vec<(u32, u64)> = tenants[0].ask(&Request::PrivateProcessList(bench.uuid.clone()))?;
    let mut agreeing = 0;
    for tenant in tenants {
        let pid = tenant.listed_pid.context("the public list has no figure to compare")?;
        agreeing += usize::from(private.contains(&(pid, bench.held_by(tenant)?.0)));
    }
    found(format!("{agreeing} of 2 processes agree"), agreeing == 2)
}
