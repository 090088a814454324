//! Measures aliquot on simulated cards, beside the bare driver and any other limiter, and prints Markdown tables.
//!
//! Unlike the tests, it makes no allowance for other work on the host, so run it on an idle machine.

mod accuracy;
mod cost;
mod limiter;

mod plot;
mod qos;

use clap::Parser;
use limiter::Limiter;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// The accuracy of one tenant on its own card
    Alone,
    /// The accuracy of several tenants on one card
    Together,
    /// How evenly a tenant is throttled, and collectives, burst and priority
    #[value(alias = "manners")]
    Qos,
    /// What a limiter adds to each call
    Cost,
}

#[derive(Parser)]
#[command(name = "cargo bench --bench performance --")]
struct Options {
    /// Measure only these parts
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    only: Vec<Part>,
    /// Leave the bare driver out of the accuracy tables, where it takes half of the time
    #[arg(long)]
    quick: bool,
    /// Also measure another limiter, given as a prefix for a command. {memory_mib} and {cores} are replaced by the
    /// share, and {dir} by a new folder for each tenant
    #[arg(long, value_name = "NAME=PREFIX")]
    limiter: Vec<Limiter>,
    /// Draw what was asked for against what was received, into this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<std::path::PathBuf>,
    /// Ignored. `cargo bench` passes this flag to every benchmark
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() {
    let options = Options::parse();
    let limiters = [vec![Limiter::Bare, Limiter::Aliquot], options.limiter].concat();
    let is_wanted = |part| options.only.is_empty() || options.only.contains(&part);
    println!("Every figure is from the SIMULATED card.");
    let in_accuracy_tables = &limiters[options.quick.into()..];
    let mut points = Vec::new();
    if is_wanted(Part::Alone) {
        points.extend(accuracy::print_alone(in_accuracy_tables));
    }
    if is_wanted(Part::Together) {
        points.extend(accuracy::print_together(in_accuracy_tables));
    }
    if let Some(path) = options.plot {
        std::fs::write(&path, plot::draw(in_accuracy_tables, &points))
            .unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    }
    if is_wanted(Part::Qos) {
        qos::print(&limiters);
    }
    if is_wanted(Part::Cost) {
        cost::print(&limiters);
    }
}

/// Prints the start of a table with a column for each limiter.
fn print_heading(title: &str, first_columns: &[&str], limiters: &[Limiter]) {
    let columns = Vec::from_iter(first_columns.iter().copied().chain(limiters.iter().map(Limiter::name)));
    println!("\n## {title}\n\n| {} |\n|{}", columns.join(" | "), " --- |".repeat(columns.len()));
}

/// Prints a row with one measurement for each limiter. If a measurement panics, its cell says "failed".
fn print_row(first_cells: &[&str], limiters: &[Limiter], mut measure: impl FnMut(&Limiter) -> String) {
    let mut cell = |limiter| std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| measure(limiter)));
    let cells = Vec::from_iter(limiters.iter().map(|limiter| cell(limiter).unwrap_or("failed".into())));
    println!("| {} | {} |", first_cells.join(" | "), cells.join(" | "));
}
