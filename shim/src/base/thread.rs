//! Runs the shim's background threads so that they do not disturb the program's signals, forks or exit.
//!
//! A fork in the middle of a thread's work would leave the driver or the log locked in the child, and an exit
//! would run the driver's destructors while the thread is using the driver. So the threads do their work inside
//! [`work`], and handlers for fork and exit [`pause`] them.

use std::cell::Cell;
use std::io;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use aliquot_share::time::{MICROSECOND, MILLISECOND, SECOND};

use super::clock;
use super::lock::Once;

/// Is set while a background thread works, or while the program forks or exits. It is a bare flag and not a
/// mutex, because it is taken and released in separate fork handlers.
static IS_TAKEN: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Several exit handlers call [`pause`], and a later one must not wait for the flag that the first took.
    static HAS_PAUSED: Cell<bool> = const { Cell::new(false) };
}

/// Runs one step of a background thread, at a time when the program is not forking or exiting.
pub fn work<T>(step: impl FnOnce() -> T) -> T {
    while IS_TAKEN.swap(true, Acquire) {
        clock::sleep(MILLISECOND);
    }
    let result = step();
    resume();
    result
}

/// Waits for a background thread's step to end, and keeps the next from starting. It waits at most a second,
/// so that a hung driver cannot stop a fork or an exit.
pub extern "C" fn pause() {
    if HAS_PAUSED.replace(true) {
        return;
    }
    let deadline = clock::now() + SECOND;
    while IS_TAKEN.swap(true, Acquire) && clock::now() < deadline {
        clock::sleep(100 * MICROSECOND);
    }
}

extern "C" fn resume() {
    HAS_PAUSED.set(false);
    IS_TAKEN.store(false, Release);
}

/// Has the background threads pause when the program exits. Call it after the driver has started: exit
/// handlers run in reverse order, so this one then runs before the driver's.
pub fn pause_at_exit() {
    static HANDLER: Once = Once::new();
    // SAFETY: the handler only uses an atomic and the clock, and the library is never unloaded.
    HANDLER.call_once(|| _ = unsafe { libc::atexit(pause) });
}

/// Starts a background thread that pauses during forks, and that never receives the program's signals.
pub fn spawn(body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers only use an atomic and the clock, and the library is never unloaded.
    HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(pause), Some(resume), Some(resume)) });

    // A new thread inherits its creator's signal mask, so signals are blocked here while it is created.
    let mut blocked = MaybeUninit::uninit();
    let mut previous = MaybeUninit::uninit();
    // SAFETY: each set is filled before it is read.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        // If SIGBUS were blocked, a truncated ledger would kill the process without running the shim's handler.
        libc::sigdelset(blocked.as_mut_ptr(), libc::SIGBUS);
        libc::pthread_sigmask(libc::SIG_SETMASK, blocked.as_ptr(), previous.as_mut_ptr());
        let spawned = std::thread::Builder::new().name("aliquot".into()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, previous.as_ptr(), std::ptr::null_mut());
        spawned.map(drop)
    }
}
