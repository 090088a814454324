//! Builds and finds the programs that the tests run: the release build, the C programs and the test tools.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex, PoisonError};

use crate::commands::{stdout_of, without_test_variables};
use crate::route::Route;

/// Returns the root of the checkout.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the package is in a workspace")
}

/// Returns the path of a file that `scripts/install-test-tools` provides, and panics if the file is missing.
#[track_caller]
pub fn tool(path: &str) -> PathBuf {
    let path = repository().join("target/tools").join(path);
    assert!(path.exists(), "{} is missing: run scripts/install-test-tools", path.display());
    path
}

/// The files that this process has built, by name.
type Cache = Mutex<BTreeMap<String, PathBuf>>;

fn build_once(cache: &Cache, name: &str, build: impl FnOnce() -> PathBuf) -> PathBuf {
    cache.lock().unwrap_or_else(PoisonError::into_inner).entry(name.to_owned()).or_insert_with(build).clone()
}

/// Builds a package with the release profile, as users get it, and returns the path of its binary.
pub fn release_binary(name: &str) -> PathBuf {
    static BUILT: Cache = Mutex::new(BTreeMap::new());
    build_once(&BUILT, name, || {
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

/// Compiles `programs/SOURCE` to a file called `name`, and returns its path.
pub fn compile(source: &str, name: &str, flags: &[&str]) -> PathBuf {
    static COMPILED: Cache = Mutex::new(BTreeMap::new());
    build_once(&COMPILED, name, || {
        let dir = release_binary("aliquot").with_file_name("test-programs");
        std::fs::create_dir_all(&dir).unwrap();
        // Another test process may be running the previous build, so replace that by a rename.
        let temporary = dir.join(format!("{name}.{}", std::process::id()));
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("programs").join(source);
        stdout_of(
            Command::new("cc")
                .args(["-std=gnu11", "-pthread", "-o"])
                .args([&temporary, &source])
                .args(flags)
                .arg("-ldl"),
        );
        std::fs::rename(temporary, dir.join(name)).unwrap();
        dir.join(name)
    })
}

/// Returns the build of `programs/probe.c` that can use a route.
pub fn probe_program(route: Route) -> PathBuf {
    static LINKED: LazyLock<PathBuf> = LazyLock::new(|| {
        // The linker needs a driver to read. Creating a simulated machine writes one.
        let dir = tempfile::tempdir().unwrap();
        let machine = dir.path().join("machine");
        stdout_of(Command::new(release_binary("aliquot")).args(["simulator", "create"]).arg(&machine));
        compile("probe.c", "probe-linked", &["-DLINKED", machine.join("lib/libcuda.so.1").to_str().unwrap()])
    });
    match route {
        Route::Linked => LINKED.clone(),
        Route::LookUp(_) => compile("probe.c", "probe", &[]),
    }
}
