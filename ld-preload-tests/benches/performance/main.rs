//! Measures the bare simulated driver, aliquot and any other limiter in one run, and prints Markdown tables.

mod accuracy;
mod cost;
mod limiter;

mod plot;
mod qos;

use clap::Parser;
use limiter::Limiter;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Alone,
    Together,
    #[value(alias = "manners")]
    Qos,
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
    /// Another limiter, as what goes before a command. {memory_mib}, {cores} and {dir}, a new folder for
    /// each tenant, are filled in
    #[arg(long, value_name = "NAME=PREFIX")]
    limiter: Vec<Limiter>,
    /// Draw what was asked for against what was received, into this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<std::path::PathBuf>,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() {
    let options = Options::parse();
    let limiters = [vec![Limiter::Bare, Limiter::Aliquot], options.limiter].concat();
    let is_wanted = |part| options.only.is_empty() || options.only.contains(&part);
    println!("Every figure is from the SIMULATED card.");
    let judged = &limiters[options.quick.into()..];
    let mut points = Vec::new();
    if is_wanted(Part::Alone) {
        points.extend(accuracy::print_alone(judged));
    }
    if is_wanted(Part::Together) {
        points.extend(accuracy::print_together(judged));
    }
    if let Some(path) = options.plot {
        std::fs::write(&path, plot::draw(judged, &points))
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

/// Prints a row. A limiter under which the program fails does not end the run.
fn print_row(first_cells: &[&str], limiters: &[Limiter], mut measure: impl FnMut(&Limiter) -> String) {
    let mut cell = |limiter| std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| measure(limiter)));
    let cells = Vec::from_iter(limiters.iter().map(|limiter| cell(limiter).unwrap_or("failed".into())));
    println!("| {} | {} |", first_cells.join(" | "), cells.join(" | "));
}
