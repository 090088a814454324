//! The libraries that this command carries.

use std::path::Path;

use aliquot_share::locations::{LIBRARY_DIR, LIBRARY_FILE, PRELOAD_FILE};
use anyhow::{Context, Result};
use object::{Object, ObjectSymbol};

use crate::host::files;

/// Differs whenever the libraries do.
pub const ID: &str = env!("LIBRARIES_ID");

macro_rules! built {
    ($file:literal) => {
        include_bytes!(concat!(env!("OUT_DIR"), "/", $file))
    };
}

pub static SHIM: &[u8] = built!("libaliquot.so");
pub static SIMULATED_DRIVER: [(&str, &[u8]); 2] =
    [("libcuda.so.1", built!("libsimulated_cuda.so")), ("libnvidia-ml.so.1", built!("libsimulated_nvml.so"))];

/// The names that one of these libraries exports.
pub fn exports(library: &'static [u8]) -> impl Iterator<Item = &'static str> {
    let file = object::File::parse(library).expect("the build embeds ELF files");
    let defined = file.dynamic_symbols().filter(ObjectSymbol::is_definition);
    defined.filter_map(|symbol| symbol.name().ok()).collect::<Vec<_>>().into_iter()
}

/// Writes the shim, and the preload list that names it at its place in a container.
pub fn write_shim(dir: &Path) -> Result<()> {
    files::put(dir, LIBRARY_FILE, SHIM)?;
    files::put(dir, PRELOAD_FILE, format!("{LIBRARY_DIR}/{LIBRARY_FILE}\n").as_bytes())
}

/// Writes a copy of this command.
pub fn write_command(dir: &Path) -> Result<()> {
    let command = std::fs::read("/proc/self/exe").context("cannot read this command's own file")?;
    files::put_with_mode(dir, "aliquot", &command, files::READABLE_BY_ALL)
}

pub fn write_simulated_driver(dir: &Path) -> Result<()> {
    SIMULATED_DRIVER.iter().try_for_each(|(name, library)| {
        files::put(dir, name, library)?;
        // Some programs ask for the name without its version.
        let _ = std::os::unix::fs::symlink(name, dir.join(name.trim_end_matches(".1")));
        Ok(())
    })
}
