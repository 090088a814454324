//! A simulated machine of one test's own, and tenants on it.

use std::ffi::OsStr;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::sleep;
use std::time::Duration;

use aliquot_simulator::{CardReport, Machine, ProcessReport};

use crate::{Probe, Route, probe_program, release_binary, stdout_of};

/// Wide, because test machines are noisy. An unlimited tenant misses it by far.
const SHARE_MARGIN: f64 = 6.0;

/// A simulated machine in a temporary folder.
pub struct Rig {
    dir: tempfile::TempDir,
    machine: Machine,
}

/// Starts processes as one tenant's children.
pub struct Tenant {
    environment: Vec<(String, String)>,
}

impl Rig {
    /// `flags` are those of `aliquot simulator create`.
    pub fn new(flags: &str) -> Self {
        let dir = tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir().unwrap();
        let machine = dir.path().join("machine");
        let mut create = Command::new(release_binary("aliquot"));
        stdout_of(create.args(["simulator", "create"]).arg(&machine).args(flags.split_whitespace()));
        std::fs::create_dir(dir.path().join("board")).unwrap();
        Self { machine: Machine::open(&machine).unwrap(), dir }
    }

    /// A machine that something else has made.
    pub fn adopt(machine: &Path) -> Self {
        let dir = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink(machine, dir.path().join("machine")).unwrap();
        Self { machine: Machine::open(machine).unwrap(), dir }
    }

    /// A folder for the test's own files.
    pub fn scratch(&self) -> &Path {
        self.dir.path()
    }

    /// The machine's folder.
    pub fn machine_dir(&self) -> PathBuf {
        self.scratch().join("machine")
    }

    /// The folder in which its tenants put their notices.
    pub fn board(&self) -> PathBuf {
        self.scratch().join("board")
    }

    /// The folder with the simulated driver.
    pub fn libraries(&self) -> PathBuf {
        self.machine_dir().join("lib")
    }

    /// `aliquot WORDS`, where the loader finds this machine's driver as it would a real one.
    pub fn aliquot(&self, words: &str) -> Command {
        let mut command = Command::new(release_binary("aliquot"));
        command.args(words.split_whitespace()).env_remove("CUDA_VISIBLE_DEVICES");
        command.env("ALIQUOT_HOME", self.scratch().join("home")).env("ALIQUOT_BOARD", self.board());
        command.env("SIMULATED_GPU_DIR", self.machine_dir()).env("LD_LIBRARY_PATH", self.libraries());
        command
    }

    /// The tenant of `aliquot run FLAGS`. With no flags its processes run without the shim.
    pub fn tenant(&self, flags: &str) -> Tenant {
        Tenant::of(&mut self.aliquot(&format!("run {flags} --")))
    }

    /// A probe that is itself the command of `aliquot run FLAGS`, so that the run lasts as long as it does.
    pub fn run(&self, flags: &str) -> Probe {
        Probe::start(self.aliquot(&format!("run {flags} --")).arg(probe_program(Route::DLSYM)))
    }

    /// A card's own books.
    pub fn card(&self, index: usize) -> CardReport {
        self.machine.session().report(index)
    }

    /// The percentage of the next half second for which a process has a card.
    pub fn busy_percent(&self, (card, pid): (usize, u32)) -> f64 {
        let before = self.card(card);
        sleep(Duration::from_millis(500));
        self.card(card).busy_percent_since(&before, pid)
    }

    /// A command in namespaces of its own, where `/dev` is empty but for a ledger's folder, and changes to
    /// `/etc` go nowhere. Each of `mounts` is a path on the host and one under those two. It needs root.
    pub fn contained(&self, tenant: &Tenant, mounts: &[[String; 2]], program: &Path) -> Command {
        const SCRIPT: &str = r#"set -e
            mount -t tmpfs none /dev; mkdir /dev/aliquot /dev/upper /dev/work
            mount -t overlay -o lowerdir=/etc,upperdir=/dev/upper,workdir=/dev/work none /etc
            while [ "$1" != -- ]; do
                if [ -d "$1" ]; then mkdir -p "$2"; else mkdir -p "${2%/*}"; touch "$2"; fi
                mount --bind "$1" "$2"; shift 2
            done
            shift; exec "$@""#;
        let mut command = tenant.command("unshare");
        command.args(["--mount-proc", "--pid", "--kill-child", "sh", "-c", SCRIPT, "sh"]);
        command.args(mounts.as_flattened()).arg("--").arg(program);
        command
    }

    /// The first card's own books on one process.
    pub fn process(&self, probe: &Probe) -> ProcessReport {
        self.card(0).process(probe.pid()).cloned().unwrap_or_default()
    }
}

impl Tenant {
    /// The tenant that a limiter makes through the environment. `prefix` is what goes before a command.
    pub fn of(prefix: &mut Command) -> Self {
        let environment = stdout_of(prefix.args(["env", "-0"]));
        let pairs = environment.split('\0').filter_map(|entry| entry.split_once('='));
        Self { environment: pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect() }
    }

    /// A command that is to run in the tenant.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(self.environment.iter().cloned());
        command
    }

    /// The same tenant, with one more variable.
    pub fn with(&self, name: &str, value: &str) -> Self {
        Self { environment: self.environment.iter().cloned().chain([(name.into(), value.into())]).collect() }
    }

    /// The value of one of its variables.
    pub fn variable(&self, name: &str) -> &str {
        &self.environment.iter().rfind(|(known, _)| known == name).expect("the variable is set").1
    }

    /// What its ledger says that it holds on a card, as `nvidia-smi` inside would show it.
    pub fn booked(&self, card: usize) -> u64 {
        self.probe(Route::DLSYM).ok(&format!("nvml-memory {card}"))[2]
    }

    /// A probe that has not started CUDA.
    pub fn probe(&self, route: Route) -> Probe {
        let mut command = self.command(probe_program(route));
        if let Route::LookUp(how) = route {
            command.arg(how);
        }
        Probe::start(&mut command)
    }

    /// A probe with a context on the first card.
    pub fn cuda(&self) -> Probe {
        self.probe(Route::RESOLVER).with_context()
    }
}

/// Keeps tests that measure time from running side by side.
pub fn wall_clock_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Checks, from the cards' side, the percentage of card time that each group of PIDs receives.
#[track_caller]
pub fn assert_shares(rig: &Rig, expected: &[(&str, Vec<u32>, f64)]) {
    let cards = || (0..rig.machine.settings().cards_mib.len()).map(|card| rig.card(card)).collect::<Vec<_>>();
    sleep(Duration::from_millis(1500));
    let before = cards();
    sleep(Duration::from_secs(3));
    let after = cards();

    let busy = |pid| {
        after.iter().zip(&before).map(|(after, before)| after.busy_percent_since(before, pid)).sum::<f64>()
    };
    let mut misses = 0;
    for (name, pids, share) in expected {
        let received: f64 = pids.iter().map(|&pid| busy(pid)).sum();
        println!("{name}: asked for {share}, received {received:.1}");
        misses += usize::from((received - share).abs() > SHARE_MARGIN);
    }
    assert_eq!(misses, 0, "shares were missed by more than {SHARE_MARGIN} points");
}
