//! What a tenant sees, beside a neighbour.

use std::io;

use aliquot_share::Bytes;
use anyhow::Result;

use super::bench::{Bench, Tenant};
use super::report::{Finding, Report, Verdict, found};
use crate::worker::{Filled, Kind, Request, Route};

const TAKEN: u64 = 128 << 20;

pub fn check(bench: &Bench, report: &mut Report) -> io::Result<()> {
    let cap = bench.cap().mib();
    let (_neighbour, mut tenant, held) = match set_up(bench) {
        Ok(scene) => scene,
        Err(error) => return report.add("a tenant and a neighbour", "both start", Err(error)),
    };

    let size = tenant.ask(&Request::CardSize).map(|bytes| Bytes(bytes).mib());
    report.add(
        "CUDA's total",
        format!("{cap} MiB"),
        size.and_then(|size| found(format!("{size} MiB"), size == cap)),
    )?;

    let pid = tenant.pid();
    for (name, query, expected) in [
        ("nvidia-smi's total", "gpu=uuid,memory.total", format!("{cap} MiB")),
        ("nvidia-smi's used", "gpu=uuid,memory.used", format!("{held} MiB")),
        ("nvidia-smi's processes", "compute-apps=gpu_uuid,pid,used_memory", format!("{pid}, {held} MiB")),
    ] {
        report.add(name, &expected, compare_nvidia_smi(bench, &mut tenant, query, &expected))?;
    }
    Ok(())
}

/// A neighbour, a tenant, and the MiB that the driver holds for the tenant.
fn set_up(bench: &Bench) -> Result<(Tenant, Tenant, u64)> {
    let neighbour = bench.bare()?;
    let mut tenant = bench.start(&["--memory", &bench.cap().to_string()], Route::GetProcAddress)?;
    tenant.ask::<Filled>(&Request::Fill { kind: Kind::Linear, piece: TAKEN, most: TAKEN })?;
    let held = bench.held_by(&tenant)?.mib();
    Ok((neighbour, tenant, held))
}

fn compare_nvidia_smi(bench: &Bench, tenant: &mut Tenant, query: &str, expected: &str) -> Result<Finding> {
    let arguments =
        vec![format!("--query-{query}"), format!("--id={}", bench.uuid), "--format=csv,noheader".into()];
    let Some(output) = tenant.ask::<Option<String>>(&Request::NvidiaSmi(arguments))? else {
        return found("nvidia-smi is not on PATH", Verdict::Skipped);
    };
    let on_card = format!("{}, ", bench.uuid);
    let lines: Vec<_> = output.lines().filter_map(|line| line.strip_prefix(&on_card)).collect();
    found(if lines.is_empty() { "nothing".into() } else { lines.join("; ") }, lines == [expected])
}
