//! Images and containers.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;
use std::sync::{LazyLock, Once};

use ld_preload_tests::*;

/// `docker WORDS`.
pub fn docker(words: &str) -> Command {
    let mut command = Command::new("docker");
    command.args(words.split_whitespace());
    command
}

fn require_docker() {
    let is_running = docker("info").output().is_ok_and(|output| output.status.success());
    assert!(is_running, "Docker is missing: install it, and start its daemon");
}

/// The image that `docker/build` makes of this checkout.
pub fn aliquot_image() -> &'static str {
    const TAG: &str = "aliquot-tests/aliquot";
    static BUILT: Once = Once::new();
    require_docker();
    BUILT.call_once(|| {
        // An optimised build would add a third to the time of CI. The benchmarks ask for one.
        let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
        let mut build = Command::new(repository().join("docker/build"));
        stdout_of(without_test_variables(build.arg(TAG).env("PROFILE", profile)));
    });
    TAG
}

/// An image with no trace of aliquot in it: the probe, `nvidia-smi` and a few system programs.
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

/// `unshimmed-probe` stands for a program that gets round the library: its loader reads no preload list.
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

/// Runs a command that starts a probe in a container. It gives the probe, with a context, and its PID on the host.
pub fn start_probe(rig: &Rig, card: usize, command: &mut Command) -> (Probe, u32) {
    let before = rig.card(card);
    let probe = Probe::start(command).with_context();
    let pids = rig.card(card).processes.into_iter().filter_map(|process| process.pid);
    (probe, pids.into_iter().find(|&pid| before.process(pid).is_none()).expect("the probe is on the card"))
}

/// A container that is removed when dropped.
pub struct Container(pub String);

impl Container {
    /// Runs a command that starts a container in the background and prints its id.
    pub fn start(command: &mut Command) -> Self {
        Self(stdout_of(command).trim().to_owned())
    }

    /// `docker exec FLAGS CONTAINER WORDS`.
    pub fn exec(&self, flags: &str, words: &str) -> Command {
        docker(&format!("exec --interactive {flags} {} {words}", self.0))
    }

    /// All that it has printed.
    pub fn log(&self) -> String {
        let output = docker("logs").arg(&self.0).output().unwrap();
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
    }

    /// The host's PID of its first process.
    pub fn pid(&self) -> u32 {
        stdout_of(docker("inspect --format {{.State.Pid}}").arg(&self.0)).trim().parse().unwrap()
    }

    /// The most memory that its first process has had resident.
    pub fn peak_mib(&self) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let kib = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1).unwrap();
        kib.parse::<f64>().unwrap() / 1024.0
    }

    /// What `nvidia-smi` answers inside to `--query-QUERY`.
    pub fn nvidia_smi(&self, query: &str) -> String {
        stdout_of(&mut self.exec("", &format!("nvidia-smi --query-{query} --format=csv,noheader,nounits")))
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let _ = docker("rm --force").arg(&self.0).output();
    }
}
