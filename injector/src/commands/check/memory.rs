//! The memory cap, for each kind of allocation and each route.

use std::io;

use aliquot_share::Bytes;
use anyhow::Result;

use super::bench::{Bench, Tenant};
use super::report::{Finding, Report, Verdict, again, found};
use crate::worker::{Ending, Filled, Kind, Request, Route};

const MIB: u64 = 1 << 20;
/// What a driver may keep of a share for its own books.
const SLACK: u64 = 8 * MIB;

pub fn check(bench: &Bench, report: &mut Report) -> io::Result<()> {
    let routes =
        [("linking", Route::Linking), ("dlsym", Route::Dlsym), ("cuGetProcAddress", Route::GetProcAddress)];
    let kinds = [
        ("linear", Kind::Linear, 8 * MIB),
        ("small", Kind::Linear, MIB / 4),
        ("pitched", Kind::Pitched, 8 * MIB),
        ("managed", Kind::Managed, 8 * MIB),
        ("stream-ordered", Kind::StreamOrdered, 32 * MIB),
        ("pools", Kind::Pool, 32 * MIB),
        ("virtual", Kind::Virtual, 8 * MIB),
        ("arrays", Kind::Array, 8 * MIB),
        ("mipmaps", Kind::Mipmap, 8 * MIB),
        ("graph nodes", Kind::Graph, 32 * MIB),
        ("stacks", Kind::Stack, 32 * MIB),
        ("modules", Kind::Module, 32 * MIB),
        ("contexts", Kind::Context, bench.context.0.max(MIB)),
    ];
    for (route_name, route) in routes {
        let mut tenant = bench.start(&["--memory", &bench.cap().to_string()], route);
        for (kind_name, kind, piece) in kinds {
            let outcome = again(tenant.as_mut()).and_then(|tenant| fill(bench, tenant, kind, piece));
            report.add(
                format!("{kind_name} by {route_name}"),
                format!("{} MiB", bench.cap().mib()),
                outcome,
            )?;
        }
    }
    Ok(())
}

/// The tenant must be refused, within its cap, and not while another piece would fit.
fn fill(bench: &Bench, tenant: &mut Tenant, kind: Kind, piece: u64) -> Result<Finding> {
    let cap = bench.cap();
    tenant.ask::<()>(&Request::Release)?;
    let at_start = bench.held_by(tenant)?;
    // It stops by itself a little past the cap, so a limit that fails does no harm.
    let most = cap.0.saturating_sub(at_start.0) + 4 * SLACK;
    let filled: Filled = tenant.ask(&Request::Fill { kind, piece, most })?;

    let mut held = bench.held_by(tenant)?;
    if kind == Kind::Managed {
        // The driver's figure leaves it out until it is used, if not for ever.
        held = held.max(Bytes(at_start.0 + filled.taken));
    }
    match filled.ending {
        Ending::Refused => {}
        Ending::Satisfied => return found(format!("{} MiB, never refused", held.mib()), false),
        Ending::Unsupported => return found("the driver does not have this kind", Verdict::Skipped),
    }

    // Refusal must be no dead end: what is given back can be had again.
    tenant.ask::<()>(&Request::Release)?;
    let refilled: Filled = tenant.ask(&Request::Fill { kind: Kind::Linear, piece: 8 * MIB, most })?;
    if at_start.0 + refilled.taken + 8 * MIB + SLACK < cap.0 {
        return found(
            format!("{} MiB, but only {} MiB came back", held.mib(), Bytes(refilled.taken).mib()),
            false,
        );
    }
    found(format!("{} MiB, then refused", held.mib()), held <= cap && held.0 + piece + SLACK > cap.0)
}
