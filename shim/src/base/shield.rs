//! Keeps the shim's own work on one of the program's threads from having effects that the driver's would not have:
//! a cancelled thread, a changed `errno`, or a signal.

use std::arch::asm;
use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

const CANCEL_DISABLE: c_int = 1;
/// The value of the floating-point control register, MXCSR, with which no operation raises a signal.
const DEFAULT_FLOAT_MODE: u32 = 0x1f80;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, previous: *mut c_int) -> c_int;
}

/// Until it is dropped, defers the thread's cancellation. It then also restores `errno`.
///
/// Sleeping or using a file would otherwise let `pthread_cancel` end the thread in the middle of the shim, with its
/// locks held.
///
/// It also sets the floating-point mode that Rust relies on, which a new thread inherits. After `feenableexcept`, a
/// division by zero in the limiter would otherwise raise SIGFPE.
#[must_use]
pub struct Shield {
    cancel_state: c_int,
    errno: c_int,
    float_mode: u32,
}

impl Shield {
    pub fn raise() -> Self {
        let mut cancel_state = 0;
        let float_mode = replace_float_mode(DEFAULT_FLOAT_MODE);
        // SAFETY: both pointers are valid, and concern only this thread.
        unsafe {
            pthread_setcancelstate(CANCEL_DISABLE, &mut cancel_state);
            Self { cancel_state, errno: *libc::__errno_location(), float_mode }
        }
    }
}

impl Drop for Shield {
    fn drop(&mut self) {
        replace_float_mode(self.float_mode);
        // SAFETY: both pointers are valid, and concern only this thread.
        unsafe {
            *libc::__errno_location() = self.errno;
            pthread_setcancelstate(self.cancel_state, &mut 0);
        }
    }
}

fn replace_float_mode(mode: u32) -> u32 {
    let mut previous = 0;
    // SAFETY: both addresses are valid. The mode is Rust's own, or the one that the program is about to get back.
    unsafe { asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &mut previous, in(reg) &mode, options(nostack)) };
    previous
}

/// Runs `action` while this thread receives no signal except SIGBUS.
///
/// If SIGBUS were blocked, a truncated ledger would kill the process without running the shim's handler.
pub fn with_signals_blocked<T>(action: impl FnOnce() -> T) -> T {
    let (mut blocked, mut previous) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        libc::sigdelset(blocked.as_mut_ptr(), libc::SIGBUS);
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), previous.as_mut_ptr());
        let result = action();
        libc::pthread_sigmask(libc::SIG_SETMASK, previous.as_ptr(), null_mut());
        result
    }
}

/// Runs a write, and discards the signal that comes with its failure: SIGPIPE if nobody reads the pipe, or SIGXFSZ if
/// the file has reached the process's limit.
pub fn write_without_signals(write: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    with_signals_blocked(|| {
        let (mut pending, mut raised) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: the set is valid for writing.
        unsafe { libc::sigpending(pending.as_mut_ptr()) };
        write().inspect_err(|error| {
            let signal = match error.raw_os_error() {
                Some(libc::EPIPE) => libc::SIGPIPE,
                Some(libc::EFBIG) => libc::SIGXFSZ,
                _ => return,
            };
            // SAFETY: each set is filled before it is read.
            unsafe {
                // A signal that was pending already is the program's own, and the new one has merged with it.
                if libc::sigismember(pending.as_ptr(), signal) == 0 {
                    libc::sigemptyset(raised.as_mut_ptr());
                    libc::sigaddset(raised.as_mut_ptr(), signal);
                    libc::sigtimedwait(
                        raised.as_ptr(),
                        null_mut(),
                        &libc::timespec { tv_sec: 0, tv_nsec: 0 },
                    );
                }
            }
        })
    })
}
