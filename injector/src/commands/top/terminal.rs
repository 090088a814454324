//! Gives the terminal back to the user when a signal ends or stops `top`, and ends `top` when its terminal goes.
//!
//! Each has a thread of its own, because the main thread may be waiting for the driver or for the terminal.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use ratatui::crossterm::{cursor, execute, terminal};
use signal_hook::consts::signal::*;
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

/// Starts the two threads. Returns a flag that is set when the screen has been lost, and must be drawn anew.
pub fn give_back_at_any_end() -> io::Result<&'static AtomicBool> {
    static MUST_REDRAW: AtomicBool = AtomicBool::new(false);
    let mut signals = Signals::new([
        SIGABRT, SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ,
    ])?;
    std::thread::spawn(move || {
        for signal in &mut signals {
            // The lock keeps the main thread from drawing on the user's own screen.
            let mut out = io::stdout().lock();
            give_back();
            let _ = emulate_default_handler(signal);
            // Only a stop returns, once `top` has been continued.
            let _ = terminal::enable_raw_mode().and_then(|()| execute!(out, terminal::EnterAlternateScreen));
            MUST_REDRAW.store(true, Relaxed);
        }
    });
    std::thread::spawn(|| {
        // With no events asked for, `poll` returns only at a hang-up or an error.
        let stdin = io::stdin();
        while poll(&mut [PollFd::new(stdin.as_fd(), PollFlags::empty())], PollTimeout::NONE)
            == Err(Errno::EINTR)
        {}
        std::process::exit(0);
    });
    Ok(&MUST_REDRAW)
}

/// Restores the terminal's modes, its screen and its cursor, as far as it is still there.
pub fn give_back() {
    let _ = terminal::disable_raw_mode();
    let _ = execute!(io::stdout(), terminal::LeaveAlternateScreen, cursor::Show);
}
