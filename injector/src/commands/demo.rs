//! `aliquot demo`: two greedy programs on one simulated card, first on their own and then with shares.

use std::io::Write;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use aliquot_share::{Bytes, Memory};
use aliquot_simulator::{Machine, Settings};
use anyhow::{Context, Result};

use crate::worker::{Batch, Filled, Kind, Request, Route, Worker};

const SETTLING: Duration = Duration::from_secs(2);
const MEASURING: Duration = Duration::from_secs(3);
const BAR_WIDTH: usize = 25;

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

#[derive(Clone, Copy, PartialEq)]
enum Round {
    Bare,
    Shared,
}

/// What a tenant received. All but `card_seen` is from the card's own books.
struct Received {
    memory: Bytes,
    busy_percent: f64,
    card_seen: Bytes,
}

pub fn run() -> Result<()> {
    let dir = tempfile::tempdir().context("cannot create a temporary folder")?;
    let settings = Settings::default();
    let machine = Machine::create(dir.path(), &settings)?;
    let card = Bytes::from_mib(settings.cards_mib[0]);

    let mut out = std::io::stdout();
    writeln!(out, "Two tenants share one SIMULATED card of {} MiB. No real GPU is used.", card.mib())?;
    writeln!(out, "Each fills its memory until it is refused, then runs kernels flat out.")?;
    writeln!(out, "What they receive is measured from the card's side, over {} s.", MEASURING.as_secs())?;
    for (round, title) in [(Round::Bare, "Without aliquot"), (Round::Shared, "With aliquot")] {
        writeln!(out, "\n{title:<17}{:>16}{:>12}", "asked for", "received")?;
        for (tenant, received) in TENANTS.iter().zip(play(round, &machine, dir.path())?) {
            print_tenant(&mut out, tenant, &received, card)?;
        }
    }
    writeln!(out, "\nOn a real card: aliquot run --memory 25% --cores 30 -- COMMAND")?;
    Ok(())
}

fn play(round: Round, machine: &Machine, dir: &Path) -> Result<Vec<Received>> {
    let mut workers = Vec::new();
    for tenant in &TENANTS {
        let share = ["--simulate", "--memory", tenant.memory, "--cores", tenant.cores];
        let flags = if round == Round::Shared { &share[..] } else { &share[..1] };
        let mut worker =
            Worker::start(flags, &[(aliquot_simulator::DIR_VARIABLE, dir.as_os_str())], Route::Dlsym)?;
        // Loads the kernel while there is room for it.
        worker.ask::<f64>(&Request::TimeKernel { rounds: 0 })?;
        workers.push(worker);
    }
    let mut cards_seen = Vec::new();
    for (worker, tenant) in workers.iter_mut().zip(&TENANTS) {
        cards_seen.push(Bytes(worker.ask(&Request::CardSize)?));
        for piece in [1 << 30, 2 << 20] {
            worker.ask::<Filled>(&Request::Fill { kind: Kind::Linear, piece, most: u64::MAX })?;
        }
        // A round takes a simulated card one nanosecond.
        let batch = Batch { rounds: tenant.kernel_us * 1000, kernels: 10, as_graph: false };
        worker.send(&Request::Work { batch, settling: SETTLING, measuring: 3 * MEASURING })?;
    }

    sleep(SETTLING);
    let before = machine.session().report(0);
    sleep(MEASURING);
    let after = machine.session().report(0);
    let received = |(worker, card_seen): (&Worker, Bytes)| {
        let pid = worker.pid();
        let memory = Bytes(after.process(pid).context("a tenant stopped early")?.memory_bytes);
        Ok(Received { memory, busy_percent: after.busy_percent_since(&before, pid), card_seen })
    };
    workers.iter().zip(cards_seen).map(received).collect()
}

fn print_tenant(out: &mut impl Write, tenant: &Tenant, received: &Received, card: Bytes) -> Result<()> {
    let mib = |size: Bytes| format!("{} MiB", size.mib());
    let asked = format!("{} = {}", tenant.memory, mib(tenant.memory.parse::<Memory>()?.on_card(card)));
    let memory_part = received.memory.0 as f64 / card.0 as f64;
    let rows = [
        (tenant.name, "memory", asked, mib(received.memory), bar(memory_part)),
        (
            "",
            "card time",
            format!("{}%", tenant.cores),
            format!("{:.1}%", received.busy_percent),
            bar(received.busy_percent / 100.0),
        ),
        ("", "card size seen", String::new(), mib(received.card_seen), String::new()),
    ];
    for (name, what, asked, got, bar) in rows {
        writeln!(out, "{}", format!("{name:<2} {what:<14}{asked:>16}{got:>12}  {bar}").trim_end())?;
    }
    Ok(())
}

fn bar(part: f64) -> String {
    format!("[{:.<BAR_WIDTH$}]", "#".repeat((part * BAR_WIDTH as f64).round() as usize))
}
