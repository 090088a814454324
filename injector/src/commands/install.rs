//! `aliquot install` unpacks the embedded shim into a folder that containers mount. A pod's init container runs
//! it, and so can anyone who sets up the mounts by hand.

use std::path::PathBuf;

use anyhow::Result;

use crate::host::embedded;

#[derive(clap::Args)]
pub struct Options {
    /// The folder to write to, which containers then mount at /usr/local/aliquot
    dir: PathBuf,

    /// Copy this command there too, so that `top` and `doctor` can run inside the containers
    #[arg(long)]
    with_command: bool,
}

pub fn run(options: Options) -> Result<()> {
    embedded::write_shim(&options.dir)?;
    if options.with_command {
        embedded::write_command(&options.dir)?;
    }
    Ok(())
}
