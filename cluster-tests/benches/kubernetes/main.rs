//! Measures the webhook, the agent and packing against a real control plane, and prints Markdown tables.
//!
//! Run it with `cargo bench --bench kubernetes`. `docs/performance.md` has the results.

mod agent;
mod packing;
mod table;
mod webhook;
mod workload;

use clap::Parser;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Webhook,
    Agent,
    Packing,
}

#[derive(Parser)]
#[command(name = "cargo bench --bench kubernetes --")]
struct Options {
    /// Measure only these parts
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    only: Vec<Part>,
    #[command(flatten)]
    packing: packing::Options,
    /// Ignored; `cargo bench` always passes this flag
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() {
    let options = Options::parse();
    let is_wanted = |part| options.only.is_empty() || options.only.contains(&part);
    println!("The cards are SIMULATED.");
    if is_wanted(Part::Webhook) {
        webhook::print();
    }
    if is_wanted(Part::Agent) {
        agent::print();
    }
    if is_wanted(Part::Packing) {
        packing::print(&options.packing);
    }
}
