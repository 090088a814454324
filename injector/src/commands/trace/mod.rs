//! `aliquot trace`: sums up and plots what the limiter wrote to `ALIQUOT_TRACE`.
//!
//! A trace may come from a stranger, so `read` bounds its size and cleans its text, and all sums are floats.

mod bars;
mod diagnosis;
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

#[derive(clap::Args)]
pub struct Options {
    /// What ALIQUOT_TRACE named, or - for standard input
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,

    /// Also draw the plot as a picture
    #[arg(long, value_name = "FILE.svg", value_parser = svg_path)]
    plot: Option<PathBuf>,

    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

/// The ending also keeps `--plot a.trace b.trace` from overwriting a trace.
fn svg_path(text: &str) -> Result<PathBuf> {
    ensure!(text.to_lowercase().ends_with(".svg"), "the picture is SVG, so its name must end in .svg");
    Ok(text.into())
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    let inode = |path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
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
    let mut out = BufWriter::new(io::stdout().lock());
    match options.json {
        true => writeln!(out, "{}", serde_json::to_string_pretty(&summary)?)?,
        false => report::write(&summary, &mut out)?,
    }
    Ok(out.flush()?)
}
