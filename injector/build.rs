//! Builds the shim and the simulated driver, which `src/host/embedded.rs` then includes in the command.
//!
//! Stable Cargo cannot make one package depend on another's shared library, so this script runs a second Cargo.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const PROFILE: &str = "embedded";
/// Each package to build, and the file that it produces.
const LIBRARIES: [(&str, &str); 3] = [
    ("aliquot-shim", "libaliquot.so"),
    ("aliquot-simulator-cuda", "libsimulated_cuda.so"),
    ("aliquot-simulator-nvml", "libsimulated_nvml.so"),
];

/// Returns a variable that Cargo sets for every build script.
fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("Cargo sets {name}"))
}

fn main() {
    for source in
        ["portable-link", "share/src", "share/Cargo.toml", "shim", "simulator", "Cargo.toml", "Cargo.lock"]
    {
        println!("cargo::rerun-if-changed=../{source}");
    }

    // OUT_DIR is TARGET/PROFILE/build/PACKAGE/out. Debug, release and clippy runs share one build.
    let out_dir = PathBuf::from(variable("OUT_DIR"));
    let target_dir = out_dir.ancestors().nth(4).unwrap_or(&out_dir).join("libraries");
    let target = variable("TARGET");
    let status = Command::new(variable("CARGO"))
        .args(["build", "--profile", PROFILE, "--target", &target, "--target-dir"])
        .arg(&target_dir)
        .args(LIBRARIES.iter().flat_map(|(package, _)| ["--package", package]))
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("Cargo can be started");
    assert!(status.success(), "the embedded libraries did not build");

    // The hash of the libraries names the folder that they are unpacked into, so two builds never share one.
    let mut contents = DefaultHasher::new();
    for (_, file) in LIBRARIES {
        let library =
            fs::read(target_dir.join(&target).join(PROFILE).join(file)).expect("the library was built");
        library.hash(&mut contents);
        fs::write(out_dir.join(file), library).expect("OUT_DIR can be written");
    }
    println!("cargo::rustc-env=LIBRARIES_ID={}-{:016x}", variable("CARGO_PKG_VERSION"), contents.finish());
}
