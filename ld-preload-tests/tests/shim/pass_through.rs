//! The shim changes nothing for a program that does not use CUDA or has no policy. If a policy is there and cannot be
//! enforced, though, the shim stops CUDA and lets nothing through.

use std::process::Command;

use ld_preload_tests::*;

#[test]
fn a_program_without_cuda_sees_no_difference_wherever_the_shim_is_in_the_list() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 1Gi --cores 30");
    std::fs::remove_file(tenant.variable("ALIQUOT_LEDGER")).unwrap();
    let layer = |n| {
        compile(
            "no_cuda.c",
            &format!("layer{n}.so"),
            &[&format!("-DLAYER={n}"), "-shared", "-fPIC", "-Wl,-Bsymbolic"],
        )
    };
    let layers = [1, 2].map(|n| layer(n).display().to_string());
    let run = |preloads: &[String]| {
        tenant
            .command(compile("no_cuda.c", "no-cuda", &[]))
            .env("LD_PRELOAD", preloads.join(":"))
            .output()
            .unwrap()
    };
    let bare = run(&layers);
    assert!(bare.stdout.starts_with(b"layers 21\n"));

    // The shim goes before, between and after two libraries that find each other with `RTLD_NEXT`.
    for position in 0..=2 {
        let mut preloads = layers.to_vec();
        preloads.insert(position, tenant.variable("LD_PRELOAD").into());
        assert_eq!(run(&preloads), bare, "{preloads:?}");
    }
    for position in 0..=1 {
        let mut preloads = vec![layers[0].clone()];
        let bare = run(&preloads);
        preloads.insert(position, tenant.variable("LD_PRELOAD").into());
        assert!(bare.stdout.starts_with(b"layers 1\n") && run(&preloads) == bare, "{preloads:?}");
    }
    assert!(!std::path::Path::new(tenant.variable("ALIQUOT_LEDGER")).exists());
}

#[test]
fn the_shim_needs_only_the_c_library() {
    let machine = TestMachine::new("");
    let needs = stdout_of(Command::new("ldd").arg(machine.tenant("--cores 30").variable("LD_PRELOAD")));
    let is_glibc = |line: &str| {
        ["linux-vdso", "libc.so", "ld-linux", "libdl.so", "libpthread.so"].iter().any(|it| line.contains(it))
    };
    assert!(needs.lines().all(is_glibc), "{needs}");
    let imports = stdout_of(
        Command::new("nm").args(["--dynamic", machine.tenant("--cores 30").variable("LD_PRELOAD")]),
    );
    assert!(imports.contains("dlopen") && !imports.contains("GLIBC_"), "{imports}");
}

#[test]
fn with_no_policy_everything_passes_through() {
    let machine = TestMachine::new("");
    let preloaded =
        machine.tenant("").with("LD_PRELOAD", machine.tenant("--cores 30").variable("LD_PRELOAD"));
    for route in Route::ALL {
        let mut probe = preloaded.probe(route).with_context();
        probe.ok("fill");
        assert_eq!(probe.ok("nvml-memory"), [16384 * MIB, 0, 16384 * MIB], "{route:?}");
        assert_eq!(probe.stderr(), "");
    }
}

#[test]
fn a_share_that_cannot_be_enforced_stops_cuda_and_says_why() {
    let machine = TestMachine::new("");
    let tenant = machine.tenant("--memory 1Gi");
    let junk = machine.scratch().join("junk");
    std::fs::write(&junk, "{}").unwrap();
    for (variable, value, cause) in [
        ("ALIQUOT_POLICY", "/nowhere/policy.json", "/nowhere/policy.json: No such file"),
        ("ALIQUOT_POLICY", junk.to_str().unwrap(), "missing field `version`"),
        ("ALIQUOT_LEDGER", "/nowhere/ledger", "cannot use the ledger /nowhere/ledger"),
        ("ALIQUOT_LEDGER", junk.to_str().unwrap(), "it has 2 bytes"),
        ("ALIQUOT_MEMORY", "512", "ALIQUOT_MEMORY: \"512\" has no unit; write \"512Mi\""),
    ] {
        for route in [Route::Linked, Route::DLSYM, Route::RESOLVER] {
            let mut probe = tenant.with(variable, value).probe(route);
            assert_eq!(probe.status("init"), NOT_PERMITTED, "{cause} {route:?}");
            assert!(probe.stderr().contains(cause), "{}", probe.stderr());
        }
    }
}
