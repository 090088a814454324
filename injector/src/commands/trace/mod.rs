//! `aliquot trace` summarises and plots the decisions that the limiter has written to the file in `ALIQUOT_TRACE`.
//!
//! `read` adds each line to a process's `totals` and `timeline`. `figures` turns those into rates, `diagnosis` says
//! what stands out in them, and `summary` holds the result. `report` prints it with the plot from `bars`, and `svg`
//! draws it.
//!
//! A trace may come from anyone, as an attachment to a bug report. `read` therefore bounds its size and cleans its
//! text, and all sums are floats, which cannot overflow.

mod bars;
mod diagnosis;
mod figures;
#[cfg(test)]
mod fixtures;
mod read;
mod report;
mod summary;
mod svg;
mod timeline;
mod totals;

use std::fs;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use self::summary::Summary;
use crate::output;

#[derive(clap::Args)]
pub struct Options {
    /// A file that was recorded with ALIQUOT_TRACE, or - for standard input
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,

    /// Also write the plot to an SVG file
    #[arg(long, value_name = "FILE.svg", value_parser = parse_svg_path)]
    plot: Option<PathBuf>,

    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

/// Accepts only a name that ends in `.svg`. This also keeps `--plot a.trace b.trace` from overwriting a trace.
fn parse_svg_path(text: &str) -> Result<PathBuf> {
    ensure!(text.to_lowercase().ends_with(".svg"), "the picture is SVG, so its name must end in .svg");
    Ok(text.into())
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    let inode = |path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    inode(one).is_some() && inode(one) == inode(other)
}

pub fn run(options: Options) -> Result<()> {
    let traces = options.files.iter().map(|path| read::from_path(path)).collect::<Result<_>>()?;
    let summary = Summary::new(traces);
    if let Some(path) = &options.plot {
        let is_input = options.files.iter().any(|file| is_same_file(file, path));
        ensure!(!is_input, "{} is one of the traces: give the plot another name", path.display());
        fs::write(path, svg::draw(&summary.processes)?)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    if options.json {
        return output::print_json(&summary);
    }
    let mut out = BufWriter::new(io::stdout().lock());
    report::write(&summary, &mut out)?;
    Ok(out.flush()?)
}
