//! Turns a mapped file of the shim's that has been cut short, which would kill the program with SIGBUS, into a
//! blank one.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use crate::tenant::{Tenant, loaded_tenant};

/// What the program itself does about the signal.
static DISPLACED: OnceLock<libc::sigaction> = OnceLock::new();

pub fn survive() {
    // SAFETY: zeroes are a valid `sigaction`, and the handler has the signature that its flag announces.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        let is_known = libc::sigaction(libc::SIGBUS, null_mut(), &mut action) == 0;
        if is_known && action.sa_sigaction != libc::SIG_IGN && DISPLACED.set(action).is_ok() {
            action.sa_sigaction = on_bus_error as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | action.sa_flags & libc::SA_RESTART;
            libc::sigaction(libc::SIGBUS, &action, null_mut());
        }
    }
}

unsafe extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    const PRIVATE: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    let mut mappings = loaded_tenant().into_iter().flat_map(Tenant::mappings);
    // SAFETY: the kernel passes `info`. Any bytes are valid in those files, so zeroes can replace a mapping.
    unsafe {
        if let Some(mapping) = mappings.find(|mapping| mapping.contains(&(*info).si_addr().addr())) {
            let (start, access) = (mapping.start as *mut c_void, libc::PROT_READ | libc::PROT_WRITE);
            if libc::mmap(start, mapping.len(), access, PRIVATE, -1, 0) == start {
                return;
            }
        }
        // It is the program's own. A fault comes again by itself, and now meets what it would have.
        libc::sigaction(signal, DISPLACED.get().map_or(std::ptr::null(), std::ptr::from_ref), null_mut());
        if !(libc::BUS_ADRALN..=libc::BUS_OBJERR).contains(&(*info).si_code) {
            libc::raise(signal);
        }
    }
}
