//! Helps each part of the benchmark print its Markdown table.

use std::time::Duration;

/// Prints a title and the head of a table.
pub fn print_heading(title: &str, columns: &[&str]) {
    println!("\n## {title}\n\n| {} |\n|{}", columns.join(" | "), " --- |".repeat(columns.len()));
}

/// Sorts `times`, and returns the one at this percentile in milliseconds.
pub fn percentile_ms(times: &mut [Duration], percent: usize) -> f64 {
    times.sort();
    times[(times.len() - 1) * percent / 100].as_secs_f64() * 1000.0
}
