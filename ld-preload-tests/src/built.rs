//! Finding and building the programs under test.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use crate::{Rig, Route, stdout_of};

/// The root of the checkout.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the package is in a workspace")
}

/// A file that `scripts/install-test-tools` provides.
#[track_caller]
pub fn tool(path: &str) -> PathBuf {
    let path = repository().join("target/tools").join(path);
    assert!(path.exists(), "{} is missing: run scripts/install-test-tools", path.display());
    path
}

type Cache = Mutex<BTreeMap<String, PathBuf>>;

fn once(cache: &Cache, key: &str, make: impl FnOnce() -> PathBuf) -> PathBuf {
    cache.lock().unwrap_or_else(PoisonError::into_inner).entry(key.to_owned()).or_insert_with(make).clone()
}

/// A package's binary as users get it, brought up to date.
pub fn release_binary(name: &str) -> PathBuf {
    static BUILT: Cache = Mutex::new(BTreeMap::new());
    once(&BUILT, name, || {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.current_dir(repository()).args([
            "build",
            "--release",
            "--message-format=json-render-diagnostics",
            "--package",
            name,
        ]);
        let messages = stdout_of(without_test_variables(&mut cargo));
        let executable =
            |line| Some(serde_json::from_str::<serde_json::Value>(line).ok()?["executable"].as_str()?.into());
        messages.lines().find_map(executable).expect("Cargo names what it built")
    })
}

/// Build scripts watch the variables that Cargo sets for a test, and would run again for them.
pub fn without_test_variables(command: &mut Command) -> &mut Command {
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}

/// Compiles `programs/SOURCE` to a file called `name`.
pub fn compile(source: &str, name: &str, flags: &[&str]) -> PathBuf {
    static COMPILED: Cache = Mutex::new(BTreeMap::new());
    once(&COMPILED, name, || {
        let dir = release_binary("aliquot").with_file_name("test-programs");
        std::fs::create_dir_all(&dir).unwrap();
        // Another test process may be running the last one.
        let draft = dir.join(format!("{name}.{}", std::process::id()));
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("programs").join(source);
        stdout_of(
            Command::new("cc")
                .args(["-std=gnu11", "-pthread", "-o"])
                .args([&draft, &source])
                .args(flags)
                .arg("-ldl"),
        );
        std::fs::rename(draft, dir.join(name)).unwrap();
        dir.join(name)
    })
}

/// The build of `probe.c` for a route.
pub fn probe_program(route: Route) -> PathBuf {
    if route != Route::Linked {
        return compile("probe.c", "probe", &[]);
    }
    let rig = Rig::new("");
    compile("probe.c", "probe-linked", &["-DLINKED", rig.libraries().join("libcuda.so.1").to_str().unwrap()])
}
