//! Polls for a condition, because nearly everything in Kubernetes happens some time after it is asked for.

use std::time::{Duration, Instant};

const TIMEOUT: Duration = Duration::from_secs(90);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Polls until `check` succeeds, and returns its value. On a timeout it panics with the last error.
#[track_caller]
pub fn wait_for<T>(what: &str, mut check: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match check() {
            Ok(value) => return value,
            Err(error) => assert!(Instant::now() < deadline, "gave up waiting for {what}: {error}"),
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Polls until `read` returns `wanted`.
#[track_caller]
pub fn wait_until<T: PartialEq<U> + std::fmt::Debug, U>(what: &str, wanted: U, mut read: impl FnMut() -> T) {
    wait_for(what, || {
        let value = read();
        if value == wanted { Ok(()) } else { Err(format!("{value:?}")) }
    });
}

/// Polls until `read` returns a text that contains `part`.
#[track_caller]
pub fn wait_for_text(part: &str, mut read: impl FnMut() -> String) {
    wait_for(&format!("{part:?}"), || {
        let text = read();
        if text.contains(part) { Ok(()) } else { Err(text) }
    });
}
