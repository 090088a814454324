//! Sends the shim's log to standard error.
//!
//! That stream is the program's. A line is dropped if writing it would raise a signal, wait for a reader that has
//! stopped, or land in some other file. The log takes no lock, so a fork or a signal cannot leave it locked.

use std::fs::File;
use std::io::Write;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::FromRawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use aliquot_share::locations::LOG_VARIABLE;
use log::LevelFilter;

use super::{environment, shield};

/// How long a line waits for room in a full pipe.
const PATIENCE_MS: i32 = 100;

/// Whether descriptor 2 has been seen closed. Whatever has that number later is one of the program's own files.
static HAS_NO_STREAM: AtomicBool = AtomicBool::new(false);
/// Identifies the file that was standard error when the program started.
static FIRST_STREAM: AtomicU64 = AtomicU64::new(0);

/// Logs a warning the first time that the process reaches this line, and never again.
macro_rules! warn_once {
    ($($message:tt)*) => {{
        static HAS_WARNED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        if !HAS_WARNED.swap(true, std::sync::atomic::Ordering::Relaxed) {
            log::warn!($($message)*);
        }
    }};
}
pub(crate) use warn_once;

struct StandardError;

impl log::Log for StandardError {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let mut room = libc::pollfd { fd: libc::STDERR_FILENO, events: libc::POLLOUT, revents: 0 };
        // SAFETY: the request is valid for writing.
        if has_stream() && unsafe { libc::poll(&mut room, 1, PATIENCE_MS) } != 0 {
            let line = format!("aliquot: {}\n", record.args());
            // SAFETY: the descriptor is open, and is only borrowed.
            let mut stream = ManuallyDrop::new(unsafe { File::from_raw_fd(libc::STDERR_FILENO) });
            let _ = shield::write_without_signals(|| stream.write_all(line.as_bytes()));
        }
    }

    fn flush(&self) {}
}

/// Returns whether descriptor 2 is standard error. A new one is meant to be inherited, so it is not closed on `exec`.
/// The first one may be, because some programs, such as Node.js, set that flag on all that they have inherited.
fn has_stream() -> bool {
    // SAFETY: the call only reads the descriptor's flags.
    let flags = unsafe { libc::fcntl(libc::STDERR_FILENO, libc::F_GETFD) };
    !HAS_NO_STREAM.fetch_or(flags < 0, Relaxed)
        && (flags == 0 || stream_id() == Some(FIRST_STREAM.load(Relaxed)))
}

fn stream_id() -> Option<u64> {
    let mut file = MaybeUninit::uninit();
    // SAFETY: the call fills the structure if it succeeds.
    let file =
        unsafe { (libc::fstat64(libc::STDERR_FILENO, file.as_mut_ptr()) == 0).then(|| file.assume_init()) }?;
    Some(file.st_dev.rotate_left(32) ^ file.st_ino)
}

/// Connects the log, which stays silent until [`start`]. The message of a panic goes to the log too.
pub fn install() {
    has_stream();
    FIRST_STREAM.store(stream_id().unwrap_or(0), Relaxed);
    let _ = log::set_logger(&StandardError);
    std::panic::set_hook(Box::new(|panic| log::error!("{panic}")));
}

/// Starts logging at the level that the environment asks for. The default is warnings and errors.
pub fn start() {
    has_stream();
    let level = environment::variable(LOG_VARIABLE).and_then(|level| level.to_str()?.parse().ok());
    log::set_max_level(level.or_else(hami_level).unwrap_or(LevelFilter::Warn));
}

/// Reads HAMi's variable for the log level, so that a pod written for HAMi keeps its setting.
fn hami_level() -> Option<LevelFilter> {
    Some(match environment::variable("LIBCUDA_LOG_LEVEL")?.to_str()?.trim().parse::<u32>().ok()? {
        0 => LevelFilter::Error,
        1 | 2 => LevelFilter::Warn,
        3 => LevelFilter::Info,
        _ => LevelFilter::Debug,
    })
}
