//! Checks the memory cap with each kind of allocation, and with each route by which a program can find the driver's
//! functions.

use std::io;

use aliquot_share::Bytes;
use anyhow::Result;

use super::finding::{Finding, Verdict, copy_error, measured};
use super::harness::{Harness, Tenant};
use super::report::Report;
use crate::worker::{Ending, Filled, MemoryKind, Request, Route};

const MIB: u64 = 1 << 20;
/// The driver may use this much of a tenant's cap for its own bookkeeping.
const SLACK: u64 = 8 * MIB;

pub fn check(harness: &Harness, report: &mut Report) -> io::Result<()> {
    let routes =
        [("linking", Route::Linking), ("dlsym", Route::Dlsym), ("cuGetProcAddress", Route::GetProcAddress)];
    let kinds = [
        ("linear", MemoryKind::Linear, 8 * MIB),
        ("small", MemoryKind::Linear, MIB / 4),
        ("pitched", MemoryKind::Pitched, 8 * MIB),
        ("managed", MemoryKind::Managed, 8 * MIB),
        ("stream-ordered", MemoryKind::StreamOrdered, 32 * MIB),
        ("pools", MemoryKind::Pool, 32 * MIB),
        ("virtual", MemoryKind::Virtual, 8 * MIB),
        ("arrays", MemoryKind::Array, 8 * MIB),
        ("mipmaps", MemoryKind::Mipmap, 8 * MIB),
        ("graph nodes", MemoryKind::Graph, 32 * MIB),
        ("stacks", MemoryKind::Stack, 32 * MIB),
        ("modules", MemoryKind::Module, 32 * MIB),
        ("contexts", MemoryKind::Context, harness.context.0.max(MIB)),
    ];
    for (route_name, route) in routes {
        let mut tenant = harness.start(&["--memory", &harness.cap().to_string()], route);
        for (kind_name, kind, piece) in kinds {
            let outcome = copy_error(tenant.as_mut()).and_then(|tenant| fill(harness, tenant, kind, piece));
            report.add(
                format!("{kind_name} by {route_name}"),
                format!("{} MiB", harness.cap().mib()),
                outcome,
            )?;
        }
    }
    Ok(())
}

/// Makes the tenant allocate until it is refused. The row passes if the tenant is then within its cap, another piece
/// would not have fitted, and what it frees can be allocated again.
fn fill(harness: &Harness, tenant: &mut Tenant, kind: MemoryKind, piece: u64) -> Result<Finding> {
    let cap = harness.cap();
    tenant.ask::<()>(&Request::Release)?;
    let at_start = harness.held_by(tenant)?;
    // The worker stops a little past the cap in any case, so a broken limit cannot fill the card.
    let most = cap.0.saturating_sub(at_start.0) + 4 * SLACK;
    let filled: Filled = tenant.ask(&Request::Fill { kind, piece, most })?;

    let mut held = harness.held_by(tenant)?;
    if kind == MemoryKind::Managed {
        // NVML counts managed memory only once it is touched, or never, so count the bytes that were granted.
        held = held.max(Bytes(at_start.0 + filled.taken));
    }
    match filled.ending {
        Ending::Refused => {}
        Ending::Satisfied => return measured(format!("{} MiB, never refused", held.mib()), false),
        Ending::Unsupported => return measured("the driver does not have this kind", Verdict::Skipped),
    }

    // After a refusal, the tenant must be able to free its memory and allocate it again.
    tenant.ask::<()>(&Request::Release)?;
    let refilled: Filled = tenant.ask(&Request::Fill { kind: MemoryKind::Linear, piece: 8 * MIB, most })?;
    if at_start.0 + refilled.taken + 8 * MIB + SLACK < cap.0 {
        return measured(
            format!("{} MiB, but only {} MiB came back", held.mib(), Bytes(refilled.taken).mib()),
            false,
        );
    }
    measured(format!("{} MiB, then refused", held.mib()), held <= cap && held.0 + piece + SLACK > cap.0)
}
