//! The shim and the simulated driver, which are embedded in this command so that it is the only file to install.
//! `build.rs` builds them, and this module unpacks them into a folder from which the loader can load them.

use std::path::Path;

use aliquot_share::locations::{LIBRARY_DIR, LIBRARY_FILE, PRELOAD_FILE};
use anyhow::{Context, Result};
use object::{Object, ObjectSymbol};

use super::files;

/// Identifies this build of the libraries, by the version and a hash of their contents.
pub const ID: &str = env!("LIBRARIES_ID");

macro_rules! built {
    ($file:literal) => {
        include_bytes!(concat!(env!("OUT_DIR"), "/", $file))
    };
}

pub static SHIM: &[u8] = built!("libaliquot.so");
/// Holds each library of the simulated driver, with the file name that NVIDIA's own has.
pub static SIMULATED_DRIVER: [(&str, &[u8]); 2] =
    [("libcuda.so.1", built!("libsimulated_cuda.so")), ("libnvidia-ml.so.1", built!("libsimulated_nvml.so"))];

/// Returns the names of the symbols that one of the embedded libraries exports.
pub fn exports(library: &'static [u8]) -> Vec<&'static str> {
    let file = object::File::parse(library).expect("the build script embeds only ELF files");
    let defined = file.dynamic_symbols().filter(ObjectSymbol::is_definition);
    defined.filter_map(|symbol| symbol.name().ok()).collect()
}

/// Writes the shim into `dir`, with an `ld.so.preload` file that names the shim's path inside a container.
pub fn write_shim(dir: &Path) -> Result<()> {
    files::write(dir, LIBRARY_FILE, SHIM)?;
    files::write(dir, PRELOAD_FILE, format!("{LIBRARY_DIR}/{LIBRARY_FILE}\n").as_bytes())
}

/// Writes a copy of this command into `dir`.
pub fn write_command(dir: &Path) -> Result<()> {
    let command = std::fs::read("/proc/self/exe").context("cannot read this command's own file")?;
    files::write_with_mode(dir, "aliquot", &command, files::READABLE_BY_ALL)
}

/// Writes the libraries of the simulated driver into `dir`.
pub fn write_simulated_driver(dir: &Path) -> Result<()> {
    for (name, library) in &SIMULATED_DRIVER {
        files::write(dir, name, library)?;
        // Some programs load the library by its name without the version. The link may exist already.
        let _ = std::os::unix::fs::symlink(name, dir.join(name.trim_end_matches(".1")));
    }
    Ok(())
}
