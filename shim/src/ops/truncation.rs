//! Keeps the program alive if another process truncates a file that the shim has mapped, such as the ledger.
//!
//! Touching a mapping past the end of its file raises SIGBUS. The handler here replaces such a mapping with zeroes,
//! and passes every other SIGBUS on to the program.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use once_cell::race::OnceBox;

use crate::state::tenant::Tenant;

/// The action for SIGBUS that was in place before the shim's.
static PREVIOUS_ACTION: OnceBox<libc::sigaction> = OnceBox::new();

/// Installs the handler once, unless the program ignores SIGBUS.
pub fn install_handler() {
    // SAFETY: zeroes are a valid `sigaction`, and the handler has the signature that `SA_SIGINFO` requires.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        let is_known = libc::sigaction(libc::SIGBUS, null_mut(), &mut action) == 0;
        if is_known && action.sa_sigaction != libc::SIG_IGN && PREVIOUS_ACTION.set(Box::new(action)).is_ok() {
            action.sa_sigaction = on_bus_error as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | action.sa_flags & libc::SA_RESTART;
            libc::sigaction(libc::SIGBUS, &action, null_mut());
        }
    }
}

unsafe extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    const PRIVATE: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    let mut mappings = Tenant::loaded().into_iter().flat_map(Tenant::mappings);
    // SAFETY: the kernel passes `info`. Any bytes are valid in the mapped files, so zeroes can replace a mapping.
    unsafe {
        if let Some(mapping) = mappings.find(|mapping| mapping.contains(&(*info).si_addr().addr())) {
            let (start, access) = (mapping.start as *mut c_void, libc::PROT_READ | libc::PROT_WRITE);
            if libc::mmap(start, mapping.len(), access, PRIVATE, -1, 0) == start {
                return;
            }
        }
        // The signal is not the shim's, so the previous action must handle it. A fault repeats when this handler
        // returns, but a signal that was sent must be raised again.
        libc::sigaction(
            signal,
            PREVIOUS_ACTION.get().map_or(std::ptr::null(), std::ptr::from_ref),
            null_mut(),
        );
        if !(libc::BUS_ADRALN..=libc::BUS_OBJERR).contains(&(*info).si_code) {
            libc::raise(signal);
        }
    }
}
