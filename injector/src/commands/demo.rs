//! `aliquot demo` runs two programs that each try to take all of one simulated card, first with no limits and then
//! with shares, and prints what each received.
//!
//! The programs are [`Worker`]s. Their figures come from the simulated card, and not from the shim.

use std::io::{self, Write};
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use aliquot_share::{Bytes, Memory};
use aliquot_simulator::{Machine, Settings};
use anyhow::{Context, Result};

use crate::output;
use crate::worker::{Batch, Filled, MemoryKind, Request, Route, Worker};

const WARM_UP: Duration = Duration::from_secs(2);
const MEASURING: Duration = Duration::from_secs(3);
const BAR_WIDTH: usize = 25;
/// One round of the worker's kernel takes a simulated card one nanosecond.
const ROUNDS_PER_MICROSECOND: u64 = 1000;

struct Tenant {
    name: &'static str,
    memory: &'static str,
    cores: &'static str,
    kernel_us: u64,
}

const TENANTS: [Tenant; 2] = [
    Tenant { name: "A", memory: "25%", cores: "30", kernel_us: 5000 },
    Tenant { name: "B", memory: "50%", cores: "60", kernel_us: 500 },
];

/// Holds what one tenant received.
struct Received {
    memory: Bytes,
    busy_percent: f64,
    /// The size of the card, as CUDA reports it to the tenant.
    card_size_seen: Bytes,
}

pub fn run() -> Result<()> {
    let dir = tempfile::tempdir().context("cannot create a temporary folder")?;
    let settings = Settings::default();
    let machine = Machine::create(dir.path(), &settings)?;
    let card = Bytes::from_mib(settings.cards_mib[0]);

    let mut out = io::stdout();
    writeln!(out, "Two tenants share one SIMULATED card of {} MiB. No real GPU is used.", card.mib())?;
    writeln!(out, "Each fills its memory until it is refused, then runs kernels flat out.")?;
    writeln!(out, "What they receive is measured from the card's side, over {} s.", MEASURING.as_secs())?;
    for (title, with_shares) in [("Without aliquot", false), ("With aliquot", true)] {
        let mut rows = vec![[title, "asked for", "received", ""].map(String::from)];
        for (tenant, received) in TENANTS.iter().zip(measure(&machine, dir.path(), with_shares)?) {
            rows.extend(tenant_rows(tenant, &received, card)?);
        }
        writeln!(out)?;
        output::write_table(&mut out, rows)?;
    }
    writeln!(out, "\nOn a real card: aliquot run --memory 25% --cores 30 -- COMMAND")?;
    Ok(())
}

/// Runs the tenants together on the machine in `dir`, and returns what each received.
fn measure(machine: &Machine, dir: &Path, with_shares: bool) -> Result<Vec<Received>> {
    let mut workers = Vec::new();
    for tenant in &TENANTS {
        let mut flags = vec!["--simulate"];
        if with_shares {
            flags.extend(["--memory", tenant.memory, "--cores", tenant.cores]);
        }
        let variables = [(aliquot_simulator::DIR_VARIABLE, dir.as_os_str())];
        let mut worker = Worker::start(&flags, &variables, Route::Dlsym)?;
        // The kernel takes memory too, so it is loaded before anyone fills the card.
        worker.load_kernel()?;
        workers.push(worker);
    }
    let mut sizes_seen = Vec::new();
    for (worker, tenant) in workers.iter_mut().zip(&TENANTS) {
        sizes_seen.push(Bytes(worker.ask(&Request::CardSize)?));
        // Large pieces fill most of the memory quickly, and small ones fill the rest.
        for piece in [1 << 30, 2 << 20] {
            worker.ask::<Filled>(&Request::Fill { kind: MemoryKind::Linear, piece, most: u64::MAX })?;
        }
        let batch = Batch { rounds: tenant.kernel_us * ROUNDS_PER_MICROSECOND, kernels: 10, as_graph: false };
        // The work outlasts the measurement. It ends when the worker is dropped.
        worker.send(&Request::Throughput { batch, warm_up: WARM_UP, measuring: 3 * MEASURING })?;
    }

    sleep(WARM_UP);
    let before = machine.session().report(0);
    sleep(MEASURING);
    let after = machine.session().report(0);
    let received = |(worker, card_size_seen): (&Worker, Bytes)| {
        let pid = worker.pid();
        let memory = Bytes(after.process(pid).context("a tenant stopped early")?.memory_bytes);
        Ok(Received { memory, busy_percent: after.busy_percent_since(&before, pid), card_size_seen })
    };
    workers.iter().zip(sizes_seen).map(received).collect()
}

fn tenant_rows(tenant: &Tenant, received: &Received, card: Bytes) -> Result<[[String; 4]; 3]> {
    let mib = |size: Bytes| format!("{} MiB", size.mib());
    let cap = tenant.memory.parse::<Memory>()?.on_card(card);
    Ok([
        [
            format!("{}  memory", tenant.name),
            format!("{} = {}", tenant.memory, mib(cap)),
            mib(received.memory),
            bar(received.memory.0 as f64 / card.0 as f64),
        ],
        [
            "   card time".into(),
            format!("{}%", tenant.cores),
            format!("{:.1}%", received.busy_percent),
            bar(received.busy_percent / 100.0),
        ],
        ["   card size seen".into(), String::new(), mib(received.card_size_seen), String::new()],
    ])
}

fn bar(fraction: f64) -> String {
    format!("[{:.<BAR_WIDTH$}]", "#".repeat((fraction * BAR_WIDTH as f64).round() as usize))
}
