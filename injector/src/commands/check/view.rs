//! Checks that CUDA and `nvidia-smi` show a tenant only its own cap, memory and process, even while a neighbour is on
//! the card.

use std::io;

use aliquot_share::Bytes;
use anyhow::Result;

use super::finding::{Finding, Verdict, measured};
use super::harness::{Harness, Tenant};
use super::report::Report;
use crate::worker::{Filled, MemoryKind, Request, Route};

const ALLOCATED_BYTES: u64 = 128 << 20;

pub fn check(harness: &Harness, report: &mut Report) -> io::Result<()> {
    let cap = harness.cap().mib();
    let (_neighbour, mut tenant, held) = match set_up(harness) {
        Ok(started) => started,
        Err(error) => return report.add("a tenant and a neighbour", "both start", Err(error)),
    };

    let size = tenant.ask(&Request::CardSize).map(|bytes| Bytes(bytes).mib());
    report.add(
        "CUDA's total",
        format!("{cap} MiB"),
        size.and_then(|size| measured(format!("{size} MiB"), size == cap)),
    )?;

    let pid = tenant.pid();
    for (name, query, expected) in [
        ("nvidia-smi's total", "gpu=uuid,memory.total", format!("{cap} MiB")),
        ("nvidia-smi's used", "gpu=uuid,memory.used", format!("{held} MiB")),
        ("nvidia-smi's processes", "compute-apps=gpu_uuid,pid,used_memory", format!("{pid}, {held} MiB")),
    ] {
        report.add(name, &expected, compare_nvidia_smi(harness, &mut tenant, query, &expected))?;
    }
    Ok(())
}

/// Starts a neighbour, and a tenant that allocates some memory. Returns both, with the MiB that NVML reports for the
/// tenant.
fn set_up(harness: &Harness) -> Result<(Tenant, Tenant, u64)> {
    let neighbour = harness.start_unlimited()?;
    let mut tenant = harness.start(&["--memory", &harness.cap().to_string()], Route::GetProcAddress)?;
    tenant.ask::<Filled>(&Request::Fill {
        kind: MemoryKind::Linear,
        piece: ALLOCATED_BYTES,
        most: ALLOCATED_BYTES,
    })?;
    let held = harness.held_by(&tenant)?.mib();
    Ok((neighbour, tenant, held))
}

/// Runs a query of `nvidia-smi` inside the tenant. The row passes if `expected` is the only line for the card.
fn compare_nvidia_smi(
    harness: &Harness,
    tenant: &mut Tenant,
    query: &str,
    expected: &str,
) -> Result<Finding> {
    let arguments =
        vec![format!("--query-{query}"), format!("--id={}", harness.uuid), "--format=csv,noheader".into()];
    let Some(output) = tenant.ask::<Option<String>>(&Request::NvidiaSmi(arguments))? else {
        return measured("nvidia-smi is not on PATH", Verdict::Skipped);
    };
    let on_card = format!("{}, ", harness.uuid);
    let lines: Vec<_> = output.lines().filter_map(|line| line.strip_prefix(&on_card)).collect();
    measured(if lines.is_empty() { "nothing".into() } else { lines.join("; ") }, lines == [expected])
}
