//! One tenant of the soak test: a pod with two CUDA processes, which is checked against its card's own figures.

use std::process::Command;
use std::time::{Duration, Instant};

use aliquot_simulator::CardReport;
use cluster_tests::*;
use fastrand::Rng;
use ld_preload_tests::*;
use serde_json::json;

/// Every tenant has this share of its card's time.
pub const CORES: f64 = 8.0;
/// Every pod is created with this memory cap, and no resize may exceed it.
const ADMITTED_MIB: u64 = 2048;
/// The probe allocates these kinds of memory.
const KINDS: [&str; 3] = ["linear", "managed", "block"];
/// A tenant may get this many points more time than its share.
const TIME_MARGIN: f64 = 3.0;
/// A tenant's share of time is judged only once it has run for this long.
const MIN_WATCHED: Duration = Duration::from_secs(30);
/// A process's own memory may grow by this much after its first context has been made.
const SPARE_MIB: f64 = 4.0;

/// Holds a running pod, and what the test knows about it.
pub struct Tenant {
    /// Both processes allocate memory. In a busy tenant, the first also launches kernels for as long as it lives.
    processes: Vec<Process>,
    is_busy: bool,
    pod: RunningPod,
    card: usize,
    /// The present memory cap in bytes.
    cap: u64,
    started_at: Instant,
    /// The time from `started_at` to the latest check.
    watched: Duration,
    /// The card time that the first process had used at the latest check.
    busy: Duration,
}

/// Holds one process in the pod.
struct Process {
    probe: Probe,
    /// The PID on the host.
    pid: u32,
    /// The probe's tokens for its live allocations.
    tokens: Vec<u64>,
    /// The number of descriptors that the process had when it started.
    descriptors: usize,
    /// Its resident memory at that time, apart from the pages of its files.
    resident_mib: f64,
}

/// Counts a process's open descriptors.
pub fn descriptors(pid: u32) -> usize {
    std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

impl Tenant {
    /// Creates the pod, and starts both of its processes.
    pub fn start(cluster: &Cluster, machine: &TestMachine, name: String, is_busy: bool) -> Self {
        cluster
            .apply(pod(&name, json!({ "memory": format!("{ADMITTED_MIB}Mi"), "cores": CORES.to_string() })));
        let pod = cluster.run_pod(&name);
        let uuid = pod.main().nvidia_smi("gpu=uuid");
        let card = (0..).find(|&card| machine.card(card).uuid == uuid.trim()).unwrap();
        let mut tenant = Self {
            processes: Vec::new(),
            is_busy,
            pod,
            card,
            cap: ADMITTED_MIB * MIB,
            started_at: Instant::now(),
            watched: Duration::ZERO,
            busy: Duration::ZERO,
        };
        tenant.add_process(machine);
        if is_busy {
            tenant.processes[0].probe.ok("spin-kernel 10000 1");
        }
        tenant.add_process(machine);
        tenant
    }

    /// Stops and removes the pod, and returns its name.
    pub fn finish(self, cluster: &Cluster) -> String {
        let name = text(&self.pod.pod["metadata"]["name"]).to_owned();
        cluster.finish(self.pod);
        name
    }

    fn add_process(&mut self, machine: &TestMachine) {
        let (probe, pid) = start_probe(machine, self.card, &mut self.pod.main().exec("", "probe"));
        let (descriptors, resident_mib) = (descriptors(pid), memory_mib(pid, "RssAnon"));
        self.processes.push(Process { probe, pid, tokens: Vec::new(), descriptors, resident_mib });
    }

    /// Kills the second process in the middle of its allocations, and starts another.
    pub fn kill_a_process(&mut self, machine: &TestMachine, random: &mut Rng) {
        let Process { mut probe, pid, .. } = self.processes.pop().unwrap();
        probe.send(&format!("churn {}", random.u64(1..64) * MIB));
        std::thread::sleep(Duration::from_millis(random.u64(..20)));
        stdout_of(Command::new("sh").args(["-c", &format!("kill -KILL {pid}")]));
        wait_until("the process to go", false, || {
            machine.card(self.card).process(pid).is_some_and(|process| process.memory_bytes > 0)
        });
        // Free the first process's memory, so that the new process's context fits under the cap.
        let first = &mut self.processes[0];
        first.probe.free(first.tokens.drain(..));
        self.add_process(machine);
    }

    /// Sets a random memory cap, and waits until both processes see it.
    pub fn resize(&mut self, cluster: &Cluster, random: &mut Rng) {
        let (name, mib) = (text(&self.pod.pod["metadata"]["name"]), random.u64(1024..=ADMITTED_MIB));
        cluster.kubectl(&format!("annotate --overwrite pod {name} aliquot.dev/memory={mib}Mi")).unwrap();
        self.cap = mib * MIB;
        for process in &mut self.processes {
            wait_until("the new cap", self.cap, || process.probe.ok("info")[0]);
        }
    }

    /// Allocates or frees at random. An allocation must succeed if and only if it fits under the cap.
    pub fn use_memory(&mut self, machine: &TestMachine, random: &mut Rng) {
        let (before, process) = (self.held(&machine.card(self.card)), &mut self.processes[random.usize(..2)]);
        if !process.tokens.is_empty() && random.u32(..3) == 0 {
            return process.probe.free([process.tokens.swap_remove(random.usize(..process.tokens.len()))]);
        }
        let size = random.u64(1..200) * 2 * MIB;
        let token = process.probe.allocate(KINDS[random.usize(..KINDS.len())], size);
        process.tokens.extend(token);
        let after = self.held(&machine.card(self.card));
        match token {
            Some(_) => assert!(after <= self.cap, "{after} bytes are held under a cap of {}", self.cap),
            None => assert!(
                before + size > self.cap,
                "{size} bytes beside {before} were refused under {}",
                self.cap
            ),
        }
    }

    /// Checks that the ledger agrees with the card, that nothing leaks, and that the share of time holds.
    pub fn check(&mut self, machine: &TestMachine) {
        let card = machine.card(self.card);
        let free = self.processes[0].probe.ok("info")[1];
        assert_eq!(free, self.cap.saturating_sub(self.held(&card)), "the ledger differs from the card");
        for process in &self.processes {
            // The shim's threads have files open for a moment at each tick, whereas a leaked one stays open.
            wait_until("a tenant's process to close its descriptors", true, || {
                descriptors(process.pid) <= process.descriptors + 2
            });
        }
        assert!(
            self.growth_mib() <= SPARE_MIB,
            "a tenant's process has grown by {:.1} MiB",
            self.growth_mib()
        );
        self.busy = Duration::from_nanos(card.process(self.processes[0].pid).unwrap().busy_ns);
        self.watched = self.started_at.elapsed();
        if let Some(percent) = self.percent_of_time() {
            assert!(
                (1.0..=CORES + TIME_MARGIN).contains(&percent),
                "a tenant has had {percent:.1}% of its card"
            );
        }
    }

    /// Returns the most that the memory of either process has grown since it started.
    pub fn growth_mib(&self) -> f64 {
        self.processes.iter().map(|it| memory_mib(it.pid, "RssAnon") - it.resident_mib).fold(0.0, f64::max)
    }

    /// Returns a busy tenant's percentage of its card's time, once it has run for long enough to judge.
    pub fn percent_of_time(&self) -> Option<f64> {
        (self.is_busy && self.watched > MIN_WATCHED).then(|| 100.0 * self.busy.div_duration_f64(self.watched))
    }

    /// Returns the memory that the card says the tenant's processes hold.
    fn held(&self, card: &CardReport) -> u64 {
        self.processes
            .iter()
            .filter_map(|process| card.process(process.pid))
            .map(|process| process.memory_bytes)
            .sum()
    }
}
