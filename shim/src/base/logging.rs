//! Sends the shim's log to standard error. It is started when the process first uses CUDA or NVML.

use std::env;
use std::io::Write;

use aliquot_share::locations::LOG_VARIABLE;
use log::LevelFilter;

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

/// Starts logging at the level that the environment asks for. The default is warnings and errors.
pub fn start() {
    let level = env::var(LOG_VARIABLE).ok().and_then(|level| level.parse().ok());
    let _ = env_logger::Builder::new()
        .filter_level(level.or_else(hami_level).unwrap_or(LevelFilter::Warn))
        .format(|line, record| writeln!(line, "aliquot: {}", record.args()))
        .try_init();
}

/// Reads HAMi's variable for the log level, so that a pod written for HAMi keeps its setting.
fn hami_level() -> Option<LevelFilter> {
    Some(match env::var("LIBCUDA_LOG_LEVEL").ok()?.trim().parse::<u32>().ok()? {
        0 => LevelFilter::Error,
        1 | 2 => LevelFilter::Warn,
        3 => LevelFilter::Info,
        _ => LevelFilter::Debug,
    })
}
