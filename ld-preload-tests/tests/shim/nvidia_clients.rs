//! NVIDIA's own programs and libraries, and popular clients of them, work on the simulator and under the shim.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use ld_preload_tests::*;
use serde_json::{Value, json};

fn nvidia_smi(tenant: &Tenant, arguments: &str) -> String {
    stdout_of(
        tenant.command(tool("debian/usr/lib/nvidia/current/nvidia-smi")).args(arguments.split_whitespace()),
    )
}

#[test]
#[ignore = "needs nvidia-smi from scripts/install-test-tools"]
fn nvidia_smi_shows_the_whole_card_outside_and_the_share_inside() {
    let machine = TestMachine::new("--host-pids --cards 16Gi,80Gi");
    let (outside, inside) = (machine.tenant(""), machine.tenant("--memory 25%"));
    let (_neighbour, mut probe) = (outside.cuda(), inside.cuda());
    probe.ok(&format!("alloc {}", 100 * MIB));

    let memory = "--query-gpu=memory.total,memory.used --format=csv,noheader,nounits";
    assert_eq!(nvidia_smi(&outside, memory), "16384, 700\n81920, 0\n");
    assert_eq!(nvidia_smi(&inside, memory), "4096, 400\n20480, 0\n");

    let processes = "--query-compute-apps=pid,name,used_memory --format=csv,noheader,nounits";
    assert_eq!(nvidia_smi(&outside, processes).lines().count(), 2);
    assert_eq!(
        nvidia_smi(&inside, processes),
        format!("{}, {}, 400\n", probe.pid(), probe_program(Route::DLSYM).display())
    );
    for report in ["", "-q", "-q -x"] {
        let text = nvidia_smi(&inside, report);
        assert!(
            text.contains("4096")
                && text.contains("/probe")
                && !text.contains("16384")
                && !text.contains("ERR!"),
            "{text}"
        );
    }
}

#[test]
#[ignore = "needs cuda-bindings and nvidia-ml-py from scripts/install-test-tools"]
fn nvidias_python_packages_work_with_and_without_the_shim() {
    let machine = TestMachine::new("--host-pids");
    let found = |flags| -> Value {
        let script = repository().join("ld-preload-tests/programs/clients.py");
        serde_json::from_str(&stdout_of(machine.tenant(flags).command(tool("python/bin/python")).arg(script)))
            .unwrap()
    };
    let expected = |three_gib, totals: [u64; 2], used, own| {
        json!({
            "3 GiB": three_gib, "copy": "hello", "cuda total": totals[0], "nvml total": totals[1],
            "nvml used": used, "own process": [own],
        })
    };
    assert_eq!(found(""), expected("CUDA_SUCCESS", [16256, 16384], 302 + 512 + 3072, false));
    assert_eq!(
        found("--memory 2Gi --cores 30"),
        expected("CUDA_ERROR_OUT_OF_MEMORY", [2048, 2048], 302 + 512, true)
    );
}

#[test]
#[ignore = "needs numba-cuda and pycuda from scripts/install-test-tools"]
fn numba_and_pycuda_see_the_share_and_survive_a_refusal() {
    let machine = TestMachine::new("--host-pids");
    // pycuda binds every function when it loads. Those that the simulator lacks get stubs that answer "not supported".
    let unsupported = machine.scratch().join("unsupported.so");
    let (real, simulated) =
        (tool("conda/cuda-compat/libcuda.so.1"), machine.libraries().join("libcuda.so.1"));
    let missing = &exports(&real) - &exports(&simulated);
    let source = String::from_iter(missing.iter().map(|name| format!("int {name}() {{ return 801; }}\n")));
    std::fs::write(unsupported.with_extension("c"), source).unwrap();
    stdout_of(
        Command::new("cc").args(["-shared", "-o"]).args([&unsupported, &unsupported.with_extension("c")]),
    );

    for (python, package) in [("python/bin/python", "numba"), ("pycuda/bin/python", "pycuda")] {
        let found = |flags| -> Value {
            let script = repository().join("ld-preload-tests/programs/kernels.py");
            serde_json::from_str(&stdout_of(
                machine.tenant(flags).command(tool(python)).arg(script).arg(package).arg(&unsupported),
            ))
            .unwrap()
        };
        assert_eq!(found(""), json!(["granted", [0, 1, 2, 3], 16256]), "{package}");
        assert_eq!(
            found("--memory 2Gi --cores 30"),
            json!(["out of memory", [0, 1, 2, 3], 2048]),
            "{package}"
        );
    }
}

#[test]
#[ignore = "needs nvitop and gpustat from scripts/install-test-tools"]
fn nvitop_and_gpustat_show_the_share_and_only_its_processes() {
    let machine = TestMachine::new("--host-pids");
    let inside = machine.tenant("--memory 4Gi");
    let (_neighbour, mut probe) = (machine.tenant("").cuda(), inside.cuda());
    probe.ok(&format!("alloc {}", 100 * MIB));

    let stat: Value =
        serde_json::from_str(&stdout_of(inside.command(tool("python/bin/gpustat")).arg("--json"))).unwrap();
    let (card, processes) = (&stat["gpus"][0], stat["gpus"][0]["processes"].as_array().unwrap());
    assert_eq!(
        json!([
            card["memory.total"],
            card["memory.used"],
            processes.len(),
            processes[0]["pid"],
            processes[0]["gpu_memory_usage"]
        ]),
        json!([4096, 400, 1, probe.pid(), 400])
    );

    let screen = stdout_of(inside.command(tool("python/bin/nvitop")).arg("--once")).replace(' ', "");
    let rows = Vec::from_iter(screen.lines().filter(|line| line.contains("MiB")));
    assert!(rows.len() == 2 && rows[0].contains("400.0MiB/4096MiB"), "{screen}");
    assert!(rows[1].contains(&format!("{}C", probe.pid())) && rows[1].contains("400.0MiB"), "{screen}");
}

/// Lists the CUDA functions that a library exports.
fn exports(library: &Path) -> BTreeSet<String> {
    let table = stdout_of(
        Command::new("nm").args(["--dynamic", "--defined-only", "--format=just-symbols"]).arg(library),
    );
    table.lines().filter(|name| name.starts_with("cu")).map(str::to_owned).collect()
}

/// Asks `cuGetProcAddress` for each function that `library` exports, at every version and with every flag. Returns each
/// answer, with the name of the file that the address is in.
fn look_up_all(machine: &TestMachine, tenant: &Tenant, library: &Path) -> Vec<(String, String)> {
    let names: BTreeSet<_> =
        exports(library).iter().map(|name| format!("{}\n", name.split('_').next().unwrap())).collect();
    let list = machine.scratch().join("names");
    std::fs::write(&list, String::from_iter(names) + "cuMemAlloc_v2\ncuNothing\n").unwrap();
    let answers = stdout_of(
        tenant
            .command(compile("proc_addresses.c", "proc-addresses", &[]))
            .stdin(std::fs::File::open(list).unwrap()),
    );
    answers
        .lines()
        .map(|line| line.rsplit_once(' ').map(|(answer, file)| (answer.into(), file.into())).unwrap())
        .collect()
}

/// Has a tenant load NVIDIA's `libcuda`, which answers look-ups without a card.
fn on_real_driver(tenant: Tenant) -> Tenant {
    tenant.with("LD_LIBRARY_PATH", tool("conda/cuda-compat").to_str().unwrap())
}

#[test]
#[ignore = "needs NVIDIA's libcuda from scripts/install-test-tools"]
fn the_simulator_answers_look_ups_as_the_real_driver_does() {
    let machine = TestMachine::new("");
    let simulated = machine.libraries().join("libcuda.so.1");
    let (ours, real) = (
        look_up_all(&machine, &machine.tenant(""), &simulated),
        look_up_all(&machine, &on_real_driver(machine.tenant("")), &simulated),
    );

    let differences: Vec<_> = ours.iter().zip(&real).filter(|(ours, real)| ours != real).collect();
    assert!(ours.len() > 20_000 && ours.len() == real.len());
    assert!(
        differences.is_empty(),
        "{} differ, first {:#?}",
        differences.len(),
        &differences[..differences.len().min(20)]
    );
}

#[test]
#[ignore = "needs NVIDIA's libcuda from scripts/install-test-tools"]
fn on_the_real_driver_a_look_up_gives_the_same_function_or_its_hook() {
    let machine = TestMachine::new("");
    let tenant = on_real_driver(machine.tenant("--memory 1Gi"));
    let (driver, hooks) =
        (tool("conda/cuda-compat/libcuda.so.1"), exports(Path::new(tenant.variable("LD_PRELOAD"))));
    let hooked_names: BTreeSet<_> = hooks.iter().map(|name| name.split('_').next().unwrap()).collect();
    assert!(hooks.is_subset(&exports(&driver)));

    let (bare, shimmed) = (
        look_up_all(&machine, &on_real_driver(machine.tenant("")), &driver),
        look_up_all(&machine, &tenant, &driver),
    );
    assert!(bare.len() > 100_000 && bare.len() == shimmed.len());
    for ((answer, file), shimmed) in bare.into_iter().zip(shimmed) {
        let is_hooked = file != "-" && hooked_names.contains(answer.split(' ').next().unwrap());
        assert_eq!(shimmed, (answer, if is_hooked { "libaliquot.so".into() } else { file }));
    }
}

/// Lists the driver's exports whose names suggest that they take memory or time, but which are neither hooked nor
/// listed as harmless.
fn unaccounted<'a>(
    driver: &'a BTreeSet<String>,
    hooks: &BTreeSet<String>,
    harmless: &[&str],
) -> Vec<&'a str> {
    const VERBS: &str = "Alloc Create Load Launch Instantiate Upload Import Open Map Register Bind Reserve Retain \
        Attach Restore Prefetch Enable Limit Add Clone Connect Acquire Capture Free Destroy Release";
    let base = |name: &'a str| name.split('_').next().unwrap();
    let has_hooked_variant = |name| hooks.iter().any(|hook| hook.split('_').next() == Some(base(name)));
    let is_suspect =
        |name| has_hooked_variant(name) || VERBS.split_whitespace().any(|verb| base(name).contains(verb));
    let is_harmless = |name| harmless.contains(&base(name)) && !has_hooked_variant(name);
    driver
        .iter()
        .map(String::as_str)
        .filter(|&name| is_suspect(name) && !hooks.contains(name) && !is_harmless(name))
        .collect()
}

#[test]
#[ignore = "needs NVIDIA's libcuda from scripts/install-test-tools"]
fn every_allocating_or_launching_export_is_hooked_or_listed_as_harmless() {
    let hooks = exports(Path::new(TestMachine::new("").tenant("--memory 1Gi").variable("LD_PRELOAD")));
    let list = std::fs::read_to_string(repository().join("shim/harmless.txt")).unwrap();
    let harmless =
        Vec::from_iter(list.lines().filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace));
    let mut driver = exports(&tool("conda/cuda-compat/libcuda.so.1"));
    driver.retain(|name| !name.starts_with("cudbg"));
    assert_eq!(
        unaccounted(&driver, &hooks, &harmless),
        [""; 0],
        "hook these, or list them in shim/harmless.txt"
    );

    // Check that the search would find new functions of that sort.
    driver.extend(["cuLaunchKernel_v2", "cuMemAllocHuge", "cuMemGetColour"].map(str::to_owned));
    assert_eq!(unaccounted(&driver, &hooks, &harmless), ["cuLaunchKernel_v2", "cuMemAllocHuge"]);
}
