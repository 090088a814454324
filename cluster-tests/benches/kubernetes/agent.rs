//! Measures one agent with 8 cards and 400 tenants: the time of a scrape, its memory, and how soon it applies a
//! resize and reports a violation.

use std::time::{Duration, Instant};

use cluster_tests::*;
use ld_preload_tests::*;
use serde_json::json;

use crate::table::{percentile_ms, print_heading};

const TENANTS: usize = 400;

pub fn print() {
    let cluster = Cluster::sharing(&[("A", "80Gi"); 8], json!({}));
    let names = Vec::from_iter((0..TENANTS).map(|index| format!("pod-{index}")));
    cluster
        .create("", list(names.iter().map(|name| pod(name, json!({ "memory": "1Gi", "cores": "2" })))))
        .unwrap();
    let claims = Vec::from_iter(names[1..].iter().map(|name| cluster.claim(name)));
    let (node, agent, machine) = (&cluster.nodes[0], &cluster.agents[0], cluster.cards());
    for batch in claims.chunks(50) {
        assert!(node.plugin.as_ref().unwrap().prepare(batch).unwrap().iter().all(Result::is_ok));
    }

    // 400 containers would be too many for a small machine. All tenants but one are therefore plain processes
    // that use their pods' ledgers.
    let tenant = machine.tenant("--memory 1Gi --cores 2");
    let start_process = |claim: &serde_json::Value| {
        let ledger = node.root.join(format!("run/ledgers/{}/main/ledger", text(&claim["metadata"]["uid"])));
        let card =
            text(&claim["status"]["allocation"]["devices"]["results"][0]["device"]).replace("gpu", "GPU");
        tenant.with("ALIQUOT_LEDGER", ledger.to_str().unwrap()).with("CUDA_VISIBLE_DEVICES", &card).cuda()
    };
    let _probes = Vec::from_iter(claims.iter().map(start_process));
    let running_pod = cluster.run_pod(&names[0]);
    let mut probe = Probe::start(&mut running_pod.main().exec("", "probe")).with_context();
    let tenants_with_memory = || {
        let has_memory =
            |line: &&str| line.starts_with("aliquot_container_memory_used_bytes") && !line.ends_with(" 0");
        agent.fetch("/metrics").lines().filter(has_memory).count()
    };
    wait_until("every tenant to show", TENANTS, tenants_with_memory);

    let mut scrapes =
        Vec::from_iter((0..200).map(|_| timed(|| assert!(agent.fetch("/metrics").len() > 100_000))));
    let mut resizes = [900, 800, 700, 600, 500].map(|mib| {
        timed(|| {
            cluster.kubectl(&format!("annotate --overwrite pod pod-0 aliquot.dev/memory={mib}Mi")).unwrap();
            wait_until("the new cap", mib * MIB, || probe.ok("info")[0]);
        })
    });
    let _unlimited = Probe::start(&mut running_pod.main().exec("", "unshimmed-probe")).with_context();
    let report = timed(|| wait_for_text("without aliquot's library", || cluster.events("pod-0")));

    print_heading("Agent", &["Case", "Measured"]);
    println!("| A scrape, median, ms | {:.1} |", percentile_ms(&mut scrapes, 50));
    println!("| A scrape, p99, ms | {:.1} |", percentile_ms(&mut scrapes, 99));
    println!("| Peak memory, MiB | {:.0} |", agent.running.main().peak_mib());
    println!(
        "| From `kubectl annotate` to the new cap, worst of five, s | {:.1} |",
        percentile_ms(&mut resizes, 100) / 1000.0
    );
    println!("| From a process without the library to its Event, s | {:.1} |", report.as_secs_f64());
}

/// Runs `work`, and returns how long it took.
fn timed(work: impl FnOnce()) -> Duration {
    let began = Instant::now();
    work();
    began.elapsed()
}
