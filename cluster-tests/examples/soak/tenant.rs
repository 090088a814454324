//! One pod with two CUDA processes, judged from its card's own books.

use std::process::Command;
use std::time::{Duration, Instant};

use aliquot_simulator::CardReport;
use cluster_tests::*;
use fastrand::Rng;
use ld_preload_tests::*;
use serde_json::json;

pub const CORES: f64 = 8.0;
const ADMITTED_MIB: u64 = 2048;
const KINDS: [&str; 3] = ["linear", "managed", "block"];
/// The margin for the time that a tenant gets, in points, and how long it is watched before that counts.
const TIME_MARGIN: (f64, Duration) = (3.0, Duration::from_secs(30));

pub struct Tenant {
    /// The first also launches kernels without end.
    processes: Vec<Process>,
    pod: RunningPod,
    card: usize,
    cap: u64,
    /// When the first process began its kernels, and its card time since.
    busy: (Instant, Duration, Duration),
}

struct Process {
    probe: Probe,
    pid: u32,
    tokens: Vec<u64>,
    descriptors: usize,
}

pub fn descriptors(pid: u32) -> usize {
    std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

impl Tenant {
    pub fn start(cluster: &Cluster, rig: &Rig, name: String) -> Self {
        cluster
            .apply(pod(&name, json!({ "memory": format!("{ADMITTED_MIB}Mi"), "cores": CORES.to_string() })));
        let pod = cluster.run_pod(&name);
        let uuid = pod.main().nvidia_smi("gpu=uuid");
        let card = (0..).find(|&card| rig.card(card).uuid == uuid.trim()).unwrap();
        let busy = (Instant::now(), Duration::ZERO, Duration::ZERO);
        let mut tenant = Self { processes: Vec::new(), pod, card, cap: ADMITTED_MIB * MIB, busy };
        tenant.add_process(rig);
        tenant.processes[0].probe.ok("spin-kernel 10000 1");
        tenant.add_process(rig);
        tenant
    }

    /// Gives its name.
    pub fn finish(self, cluster: &Cluster) -> String {
        let name = text(&self.pod.pod["metadata"]["name"]).to_owned();
        cluster.finish(self.pod);
        name
    }

    fn add_process(&mut self, rig: &Rig) {
        let (probe, pid) = start_probe(rig, self.card, &mut self.pod.main().exec("", "probe"));
        self.processes.push(Process { probe, pid, tokens: Vec::new(), descriptors: descriptors(pid) });
    }

    /// Kills the second process in the middle of its allocations, and starts another.
    pub fn kill_a_process(&mut self, rig: &Rig, random: &mut Rng) {
        let Process { mut probe, pid, .. } = self.processes.pop().unwrap();
        probe.send(&format!("churn {}", random.u64(1..64) * MIB));
        std::thread::sleep(Duration::from_millis(random.u64(..20)));
        stdout_of(Command::new("sh").args(["-c", &format!("kill -KILL {pid}")]));
        wait_until("the process to go", false, || {
            rig.card(self.card).process(pid).is_some_and(|it| it.memory_bytes > 0)
        });
        // Its successor needs room for a context.
        let first = &mut self.processes[0];
        first.probe.give(first.tokens.drain(..));
        self.add_process(rig);
    }

    pub fn resize(&mut self, cluster: &Cluster, random: &mut Rng) {
        let (name, mib) = (text(&self.pod.pod["metadata"]["name"]), random.u64(1024..=ADMITTED_MIB));
        cluster.kubectl(&format!("annotate --overwrite pod {name} aliquot.dev/memory={mib}Mi")).unwrap();
        self.cap = mib * MIB;
        for process in &mut self.processes {
            wait_until("the new cap", self.cap, || process.probe.ok("info")[0]);
        }
    }

    /// What is granted must fit under the cap, and what is refused must not have.
    pub fn use_memory(&mut self, rig: &Rig, random: &mut Rng) {
        let (before, process) = (self.held(&rig.card(self.card)), &mut self.processes[random.usize(..2)]);
        if !process.tokens.is_empty() && random.u32(..3) == 0 {
            return process.probe.give([process.tokens.swap_remove(random.usize(..process.tokens.len()))]);
        }
        let size = random.u64(1..200) * 2 * MIB;
        let token = process.probe.take(KINDS[random.usize(..KINDS.len())], size);
        process.tokens.extend(token);
        let after = self.held(&rig.card(self.card));
        match token {
            Some(_) => assert!(after <= self.cap, "{after} bytes are held under a cap of {}", self.cap),
            None => assert!(
                before + size > self.cap,
                "{size} bytes beside {before} were refused under {}",
                self.cap
            ),
        }
    }

    pub fn check(&mut self, rig: &Rig) {
        let card = rig.card(self.card);
        let free = self.processes[0].probe.ok("info")[1];
        assert_eq!(free, self.cap.saturating_sub(self.held(&card)), "the ledger differs from the card");
        for process in &self.processes {
            assert!(
                descriptors(process.pid) <= process.descriptors + 2,
                "a tenant's process leaks descriptors"
            );
        }
        let busy = Duration::from_nanos(card.process(self.processes[0].pid).unwrap().busy_ns);
        (self.busy.1, self.busy.2) = (self.busy.0.elapsed(), busy);
        if let Some(percent) = self.percent_of_time() {
            assert!(
                (1.0..=CORES + TIME_MARGIN.0).contains(&percent),
                "a tenant has had {percent:.1}% of its card"
            );
        }
    }

    pub fn percent_of_time(&self) -> Option<f64> {
        let (_, watched, busy) = self.busy;
        (watched > TIME_MARGIN.1).then(|| 100.0 * busy.div_duration_f64(watched))
    }

    fn held(&self, card: &CardReport) -> u64 {
        self.processes.iter().filter_map(|process| card.process(process.pid)).map(|it| it.memory_bytes).sum()
    }
}
