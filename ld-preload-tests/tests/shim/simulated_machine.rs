//! The parts of the simulator that the node agent uses: NVML through `nvml-wrapper`, faults, and the Container Device
//! Interface (CDI) spec.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use aliquot_simulator::CardIdentity;
use ld_preload_tests::*;
use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use serde_json::Value;

/// Gives a test NVML on a new machine.
///
/// The simulated NVML finds its machine through the environment. So this runs the calling test again in a child
/// process with that environment. It returns NVML in the child, and `None` in the parent once the child has passed.
fn nvml_on(flags: &str) -> Option<Nvml> {
    if std::env::var_os("TESTED_ALIQUOT").is_some() {
        return Some(Nvml::init().unwrap());
    }
    let machine = TestMachine::new(flags);
    let mut child = machine.tenant("").command(std::env::current_exe().unwrap());
    child
        .args(["--exact", std::thread::current().name().unwrap()])
        .env("TESTED_ALIQUOT", release_binary("aliquot"));
    assert!(stdout_of(child.env("TESTED_PROBE", probe_program(Route::DLSYM))).contains("1 passed"));
    None
}

/// Runs `aliquot simulator WORDS` from that child process.
fn simulator(words: &str) {
    stdout_of(
        Command::new(std::env::var_os("TESTED_ALIQUOT").unwrap()).arg("simulator").args(words.split(' ')),
    );
}

#[test]
fn faults_reach_a_running_process_and_only_the_card_that_has_them() {
    let Some(nvml) = nvml_on("--cards 16Gi,80Gi --models A10,A100") else { return };
    let cards = [0, 1].map(|index| nvml.device_by_index(index).unwrap());
    assert_eq!(cards.each_ref().map(|card| card.name().unwrap()), ["Simulated A10", "Simulated A100"]);

    simulator("set --card 1 --state lost");
    assert!(matches!(cards[1].memory_info(), Err(NvmlError::GpuLost)) && cards[0].memory_info().is_ok());
    for (state, modes) in [("mig", [0, 1]), ("healthy", [0, 0])] {
        simulator(&format!("set --card 1 --state {state}"));
        assert_eq!(cards.each_ref().map(|card| card.mig_mode().unwrap().current), modes);
    }

    simulator("xid --card 1 --code 13");
    let set =
        cards[1].register_events(EventTypes::CRITICAL_XID_ERROR, nvml.create_event_set().unwrap()).unwrap();
    simulator("xid --card 0 --code 48");
    simulator("xid --card 1 --code 79");
    let event = set.wait(5000).unwrap();
    assert_eq!((event.device.index().unwrap(), event.event_data), (1, Some(XidError::Value(79))));
    assert!(matches!(set.wait(30), Err(NvmlError::Timeout)));
}

#[test]
fn heat_and_power_follow_the_load() {
    let Some(nvml) = nvml_on("--sample-period-ms 20") else { return };
    let card = nvml.device_by_index(0).unwrap();
    let sensors = || (card.temperature(TemperatureSensor::Gpu).unwrap(), card.power_usage().unwrap());
    assert_eq!(sensors(), (30, 50_000));
    let mut probe = Probe::start(&mut Command::new(std::env::var_os("TESTED_PROBE").unwrap())).with_context();
    probe.ok("spin-kernel 1000000 0");
    eventually("the card is hot", || sensors() == (75, 300_000));
}

#[test]
fn a_machine_is_reused_only_with_its_own_settings_and_its_libraries_are_replaced_whole() {
    let machine = TestMachine::new("--cards 1Gi");
    let create = |flags: &str| {
        machine.aliquot(&format!("simulator create {} {flags}", machine.machine_dir().display()))
    };
    let library = machine.libraries().join("libcuda.so.1");
    fs::write(&library, "an older build").unwrap();
    let old = fs::File::open(&library).unwrap();

    stdout_of(&mut create("--cards 1Gi --reuse"));

    assert_eq!((old.metadata().unwrap().len(), old.metadata().unwrap().nlink()), (14, 0));
    assert_eq!(machine.tenant("").cuda().ok("total 0")[0], 896 * MIB);
    // The libraries of release 0.1 refuse unknown fields, so a setting that has its default must not be written.
    assert!(!fs::read_to_string(machine.machine_dir().join("settings.json")).unwrap().contains("models"));
    for (mut command, cause) in [
        (create("--cards 2Gi --reuse"), "has other settings"),
        (create("--cards 1Gi"), "already a simulated machine"),
        (create("--cards 1Gi,1Gi,1Gi --models A,B"), "one model for each card"),
        (machine.aliquot("simulator xid --card 1 --code 79"), "no card 1"),
    ] {
        let (_, message) = failure_of(&mut command);
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
#[ignore = "needs root, for namespaces, and nvidia-smi from scripts/install-test-tools"]
fn a_container_sees_the_cards_of_its_cdi_devices_and_the_host_sees_its_processes() {
    let machine = TestMachine::new("--cards 1Gi,2Gi,3Gi");
    let mut create =
        machine.aliquot("simulator create machine --cards 1Gi,2Gi,3Gi --reuse --cdi-spec cdi/gpu.json");
    stdout_of(create.current_dir(machine.scratch()));
    let spec: Value =
        serde_json::from_slice(&fs::read(machine.scratch().join("cdi/gpu.json")).unwrap()).unwrap();
    let mounts = |of: &Value| {
        let paths =
            |mount: &Value| ["hostPath", "containerPath"].map(|key| mount[key].as_str().unwrap().to_owned());
        Vec::from_iter(of["containerEdits"]["mounts"].as_array().unwrap().iter().map(paths))
    };
    let device = |name: &str| {
        mounts(spec["devices"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap())
    };
    assert!(
        mounts(&spec)
            .iter()
            .all(|[host, _]| Path::new(host).starts_with(machine.machine_dir()) && Path::new(host).exists())
    );
    assert_eq!((spec["kind"].as_str(), mounts(&spec).len()), (Some("nvidia.com/gpu"), 5));

    let nodes = [device("1"), device(&CardIdentity(2).uuid_text())].concat();
    let contained = |program: &Path| machine.in_container(&machine.tenant(""), &nodes, program);
    let nvidia_smi = tool("debian/usr/lib/nvidia/current/nvidia-smi");
    let cards =
        stdout_of(contained(&nvidia_smi).args(["--query-gpu=index,memory.total", "--format=csv,noheader"]));
    assert_eq!(cards, "0, 2048 MiB\n1, 3072 MiB\n");
    assert!(stdout_of(contained(&nvidia_smi).args(["-q", "-x", "-i", "0"])).contains("<minor_number>1<"));

    let mut probe = Probe::start(&mut contained(&probe_program(Route::DLSYM))).with_context();
    assert_eq!((probe.ok("total 0")[0], probe.ok("nvml-processes 0")[1]), (1920 * MIB, 1));
    let [count, host_pid, _] = machine.tenant("").probe(Route::DLSYM).ok("nvml-processes 1");
    let status = fs::read_to_string(format!("/proc/{host_pid}/status")).unwrap();
    assert!(count == 1 && status.contains(&format!("NSpid:\t{host_pid}\t1\n")), "{status}");
}
