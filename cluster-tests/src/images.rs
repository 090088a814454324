//! Builds the two Docker images that the tests use. Each is built once in a run, and needs no registry.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;
use std::sync::{LazyLock, Once};

use ld_preload_tests::{Route, probe_program, repository, stdout_of, tool, without_test_variables};

use crate::docker::docker;

fn require_docker() {
    let is_running = docker("info").output().is_ok_and(|output| output.status.success());
    assert!(is_running, "Docker is missing: install it, and start its daemon");
}

/// Returns the name of aliquot's own image, which `docker/build` makes from this checkout.
pub fn aliquot_image() -> &'static str {
    const TAG: &str = "aliquot-tests/aliquot";
    static BUILT: Once = Once::new();
    require_docker();
    BUILT.call_once(|| {
        // An optimised build would add a third to the time of CI. Benchmarks are optimised, and so get one.
        let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
        let mut build = Command::new(repository().join("docker/build"));
        stdout_of(without_test_variables(build.arg(TAG).env("PROFILE", profile)));
    });
    TAG
}

/// Returns the name of the image for tenants' pods. It has the probe, `nvidia-smi` and a few system programs,
/// but nothing of aliquot.
pub fn workload_image() -> &'static str {
    static TAG: LazyLock<&str> = LazyLock::new(|| {
        require_docker();
        let context = tempfile::tempdir().unwrap();
        let mut copy = Command::new(repository().join("docker/copy-with-libraries"));
        copy.arg(context.path().join("root")).args(["/bin/sh", "/bin/sleep", "/usr/bin/env"]);
        stdout_of(
            copy.arg(probe_program(Route::DLSYM)).arg(tool("debian/usr/lib/nvidia/current/nvidia-smi")),
        );
        add_unshimmed_probe(&context.path().join("root"));
        std::fs::write(context.path().join("Dockerfile"), "FROM scratch\nCOPY root/ /\n").unwrap();
        stdout_of(docker("build --tag aliquot-tests/workload").arg(context.path()));
        "aliquot-tests/workload"
    });
    *TAG
}

/// Adds `unshimmed-probe`, which plays a program that bypasses the shim.
///
/// It runs the probe through a copy of the dynamic loader in which the path of `/etc/ld.so.preload` is broken.
fn add_unshimmed_probe(root: &std::path::Path) {
    let mut loader = std::fs::read(root.join("lib64/ld-linux-x86-64.so.2")).unwrap();
    for at in Vec::from_iter(memchr::memmem::find_iter(&loader, b"/etc/ld.so.preload")) {
        loader[at + 1] = b'_';
    }
    for (name, contents) in [
        ("loader", &loader[..]),
        ("unshimmed-probe", b"#!/usr/bin/sh\nexec /usr/bin/loader /usr/bin/probe\n".as_slice()),
    ] {
        let mut file = std::fs::OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o755)
            .open(root.join("usr/bin").join(name))
            .unwrap();
        file.write_all(contents).unwrap();
    }
}
