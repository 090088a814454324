//! Measures the webhook, the agent and packing against a real control plane, and prints Markdown tables.

mod agent;
mod packing;
mod webhook;
mod workload;

use std::time::Duration;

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
    /// Cargo passes this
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

fn print_heading(title: &str, columns: &[&str]) {
    println!("\n## {title}\n\n| {} |\n|{}", columns.join(" | "), " --- |".repeat(columns.len()));
}

fn percentile_ms(times: &mut [Duration], percent: usize) -> f64 {
    times.sort();
    times[(times.len() - 1) * percent / 100].as_secs_f64() * 1000.0
}
