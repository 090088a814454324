//! Text from outside never reaches a terminal as a command, and `aliquot top` always gives its terminal back.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};

use ld_preload_tests::*;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::pty::{Winsize, openpty};
use nix::sys::termios::{LocalFlags, tcgetattr};

/// Starts `top` on a new terminal, which does not control it and so sends it no SIGHUP. Returns `top` once it has
/// drawn, with the two ends of the terminal.
fn top_on_a_terminal(machine: &TestMachine) -> (Child, File, OwnedFd) {
    let mut top = machine.aliquot("top");
    let pty = openpty(&Winsize { ws_row: 24, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
    fcntl(&pty.master, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).unwrap();
    let end = || Stdio::from(pty.slave.try_clone().unwrap());
    let top = top.stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
    let (mut master, mut drawn) = (File::from(pty.master), Vec::new());
    while !String::from_utf8_lossy(&drawn).contains("Card") {
        let mut part = [0; 4096];
        let length = master.read(&mut part).unwrap();
        drawn.extend(&part[..length]);
    }
    (top, master, pty.slave)
}

#[test]
fn top_gives_the_terminal_back_at_a_signal_and_ends_when_the_terminal_goes() {
    let machine = TestMachine::new("");
    let echoes = |terminal: &OwnedFd| tcgetattr(terminal).unwrap().local_flags.contains(LocalFlags::ECHO);
    let signal = |top: &Child, name: &str| {
        stdout_of(Command::new("sh").args(["-c", &format!("kill -{name} {}", top.id())]))
    };
    for (name, number) in [("TERM", 15), ("INT", 2), ("HUP", 1), ("USR1", 10), ("ALRM", 14)] {
        let (mut top, _master, terminal) = top_on_a_terminal(&machine);
        assert!(!echoes(&terminal));
        signal(&top, name);
        assert_eq!((top.wait().unwrap().signal(), echoes(&terminal)), (Some(number), true));
    }

    let (mut top, master, terminal) = top_on_a_terminal(&machine);
    signal(&top, "TSTP");
    let is_stopped = || std::fs::read_to_string(format!("/proc/{}/stat", top.id())).unwrap().contains(") T ");
    eventually("a stopped top has given the terminal back", || is_stopped() && echoes(&terminal));
    signal(&top, "CONT");
    eventually("top has the terminal again", || !echoes(&terminal));

    drop(master);
    eventually("top has ended", || top.try_wait().unwrap().is_some());
    assert_ne!(top.wait().unwrap().code(), Some(101), "it panicked");
}

#[test]
fn no_command_passes_on_the_control_characters_in_a_name() {
    const NAME: &str = "job\u{1b}[2J\u{9b}2J\u{202e}";
    let machine = TestMachine::new("");
    let program = machine.scratch().join(NAME);
    std::os::unix::fs::symlink(probe_program(Route::DLSYM), &program).unwrap();
    let probe = Probe::start(machine.aliquot("run --memory 1Gi --").arg(&program)).with_context();
    let status = stdout_of(&mut machine.aliquot("top --json"));
    let file = machine.scratch().join("status.json");
    let forged = serde_json::to_string(NAME).unwrap();
    std::fs::write(&file, status.replace("\"Simulated GPU\"", &forged)).unwrap();

    for words in [
        "top --json",
        "doctor",
        &format!("doctor --pid {}", probe.pid()),
        &format!("top --json --status {}", file.display()),
        &format!("top --json --status {NAME}"),
        &format!("set {NAME} --memory 1Gi"),
        &format!("run --name {NAME} -- true"),
        &format!("run --memory {NAME} -- true"),
        &format!("run --simulate={NAME} -- true"),
        &format!("trace {NAME}"),
        &format!("load {NAME}"),
        NAME,
    ] {
        let output = machine.aliquot(words).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(!text.is_empty() && !text.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{words:?}: {text:?}");
    }
}
