//! The shim takes its locks in the order that `shim/src/state/lock_order.rs` states.
//!
//! These tests preload a debug build of the shim, which panics as soon as a thread takes a lock out of order. So a
//! mistake shows on the first run of its path, without the unlucky timing that a real deadlock needs.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use ld_preload_tests::*;

use crate::memory_kinds::{MEASURED_AFTERWARDS, RESERVED_FIRST};

const VIOLATION: &str = "lock order violated";
/// A share with a cap, a cores limit and a burst, so that the shim uses all its locks.
const SHARE: &str = "--memory 1Gi --cores 30 --burst";
/// The flags of a complete driver, and of drivers that send the shim down each of its fallback paths.
const DRIVERS: [&str; 4] = [
    "--host-pids",
    "--unsupported nvmlInit_v2,nvmlInitWithFlags",
    "--unsupported cuThreadExchangeStreamCaptureMode,cuStreamIsCapturing",
    "--unsupported cuMemPoolGetAttribute,cuDeviceGetGraphMemAttribute",
];

static CHECKED_SHIM: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(repository());
    cargo.args(["build", "--package", "aliquot-shim", "--message-format=json-render-diagnostics"]);
    let library = |line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        let path = PathBuf::from(message["filenames"][0].as_str()?);
        path.ends_with("libaliquot.so").then_some(path)
    };
    stdout_of(without_test_variables(&mut cargo)).lines().find_map(library).expect("Cargo names the library")
});

/// Returns a tenant whose processes load the debug build in place of the shipped one.
fn checked_tenant(machine: &TestMachine, share: &str) -> Tenant {
    machine.tenant(share).with("LD_PRELOAD", CHECKED_SHIM.to_str().unwrap())
}

/// Starts a probe that has the primary context of the first card.
fn with_primary_context(tenant: &Tenant) -> Probe {
    let mut probe = tenant.probe(Route::RESOLVER);
    run(&mut probe, &["init", "primary-context 0"]);
    probe
}

#[track_caller]
fn run(probe: &mut Probe, commands: &[&str]) {
    for command in commands {
        probe.ok(command);
    }
}

/// A violation in a hook also fails that call. One in a background thread or at exit shows only here.
#[track_caller]
fn assert_no_panic(probe: &Probe) {
    assert!(!probe.stderr().contains("panicked"), "{}", probe.stderr());
}

#[test]
fn the_debug_build_has_the_check_and_the_shipped_build_does_not() {
    let machine = TestMachine::new("");
    let has_check = |tenant: Tenant| {
        let probe = tenant.cuda();
        let mappings = fs::read_to_string(format!("/proc/{}/maps", probe.pid())).unwrap();
        let library = mappings.split_whitespace().find(|word| word.ends_with("/libaliquot.so")).unwrap();
        fs::read(library).unwrap().windows(VIOLATION.len()).any(|bytes| bytes == VIOLATION.as_bytes())
    };
    assert!(has_check(checked_tenant(&machine, SHARE)));
    assert!(!has_check(machine.tenant(SHARE)));
}

#[test]
fn every_kind_of_memory_is_allocated_refused_and_freed_in_lock_order() {
    for driver in DRIVERS {
        for kind in RESERVED_FIRST.iter().chain(&MEASURED_AFTERWARDS) {
            let machine = TestMachine::new(driver);
            let mut probe = with_primary_context(&checked_tenant(&machine, SHARE));
            let tokens = probe.fill_with(kind, 200 * MIB);
            probe.free(tokens);
            // Filling the share again makes the shim recount, wait for queued frees and trim the pools.
            run(&mut probe, &["fill", "info", "wait", "trim"]);
            assert_no_panic(&probe);
        }
    }
}

#[test]
fn imports_and_the_memory_of_launches_are_counted_in_lock_order() {
    let machine = TestMachine::new("--imports-listed");
    let mut probe = checked_tenant(&machine, SHARE).cuda();
    for kind in ["ipc", "imported", "heap", "launched"] {
        let token = probe.allocate(kind, 100 * MIB);
        assert!(token.is_some(), "{kind}");
        probe.free(token);
    }
    probe.ok("large-stack-kernel 2048");
    probe.fill_with("launched", 200 * MIB);
    assert!(probe.stderr().contains("past the share"), "{}", probe.stderr());
    assert_no_panic(&probe);
}

#[test]
fn threads_launch_in_lock_order_while_another_allocates_captures_and_forks() {
    for driver in DRIVERS {
        let machine = TestMachine::new(driver);
        let mut neighbour = machine.tenant("--cores 30").cuda();
        neighbour.ok("spin-kernel 1000 4");
        let mut probe = checked_tenant(&machine, SHARE).cuda();
        // These threads never synchronise, because that would invalidate the captures below.
        run(&mut probe, &["spin-kernel 500", "spin-four-streams 200", "spin-per-thread 1000"]);
        eventually("the threads have launched", || probe.ok("statistics")[0] > 0);

        for _ in 0..3 {
            for kind in ["linear", "async", "mapped", "array", "context"] {
                let token = probe.allocate(kind, 8 * MIB);
                probe.free(token);
            }
            run(&mut probe, &["capture 100 5", "replay 0", "fork 0", "info"]);
        }
        assert_no_panic(&probe);
    }
}

#[test]
fn contexts_with_unread_timings_are_destroyed_in_lock_order() {
    for (create, destroy) in [
        ("context 0", "destroy"),
        ("context 0", "detach"),
        ("primary-context 0", "release 0"),
        ("primary-context 0", "reset 0"),
    ] {
        let machine = TestMachine::new("");
        let mut probe = checked_tenant(&machine, SHARE).probe(Route::RESOLVER);
        run(&mut probe, &["init", create, "timed 2000 3", "nvml-utilisation", "begin-capture", destroy]);
        assert_eq!(machine.card(0).used_bytes, 0, "{destroy}");
        assert_no_panic(&probe);
    }
}

#[test]
fn a_green_context_is_adopted_and_destroyed_in_lock_order() {
    let machine = TestMachine::new("");
    let mut probe = with_primary_context(&checked_tenant(&machine, SHARE));
    let green = probe.allocate("green", 0).unwrap();
    run(&mut probe, &[&format!("enter-green {green}"), "timed 2000 3"]);
    probe.free([green]);
    assert_no_panic(&probe);
}

#[test]
fn a_process_is_resized_and_exits_in_lock_order() {
    let machine = TestMachine::new("");
    let policy = machine.scratch().join("policy.json");
    let set_share = |fields: &str| {
        let temporary = policy.with_extension("new");
        fs::write(&temporary, format!(r#"{{"version":1,{fields}}}"#)).unwrap();
        fs::rename(temporary, &policy).unwrap();
    };
    set_share(r#""memory":"1Gi""#);
    let mut probe = checked_tenant(&machine, SHARE).with("ALIQUOT_POLICY", policy.to_str().unwrap()).cuda();

    // The first change creates the limiter, and the second reconfigures it.
    for (cap_mib, cores) in [(2048, 50), (512, 20)] {
        set_share(&format!(r#""memory":"{cap_mib}Mi","cores":"{cores}""#));
        eventually("the process has its new cap", || {
            probe.ok("timed 1000 2");
            assert_no_panic(&probe);
            probe.ok("total 0")[0] == cap_mib * MIB
        });
    }
    // The exit handler runs on whichever of the shim's threads ends last.
    probe.send("exit-main-thread");
    assert!(probe.wait().success(), "{}", probe.stderr());
    assert_no_panic(&probe);
}

/// Creating a context holds the card's `primary` lock, and adopting the current context needs that lock too.
#[test]
fn a_context_that_does_not_fit_is_refused_while_the_current_one_has_never_been_used() {
    let machine = TestMachine::new("");
    for tenant in [checked_tenant(&machine, "--memory 1Gi"), machine.tenant("--memory 1Gi")] {
        let mut probe = with_primary_context(&tenant);
        let green = probe.allocate("green", 0).unwrap();
        // This free never finishes, so the search for room goes as far as waiting for queued frees.
        run(&mut probe, &[&format!("free-behind-kernel {} 0", 512 * MIB), &format!("enter-green {green}")]);
        assert_eq!(probe.status("context 0"), OUT_OF_MEMORY, "{}", probe.stderr());
        assert_no_panic(&probe);
    }
}
