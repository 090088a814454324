//! Replaces `dlopen`, only to notice `RTLD_DEEPBIND`. A library that is loaded with that flag prefers its own
//! dependencies to a preloaded library, so its calls to the driver pass no hook, and the user should be told.
//!
//! The C library's `dlopen` searches the folders of whichever library calls it. So, like `dlsym`, this one leaves no
//! stack frame. It therefore never sees the handle, which is examined at the program's next `dlsym`.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};

use crate::base::loader::{gpu_user, real_dlopen};
use crate::base::logging::warn_once;
use crate::base::shield::Shield;
use crate::ops::startup;

thread_local! {
    /// Whether the library that this thread loaded last has the flag, and has yet to be examined.
    static IS_DEEP_BOUND: Cell<bool> = const { Cell::new(false) };
}

#[unsafe(naked)]
#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, allow(dead_code))]
unsafe extern "C" fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void {
    std::arch::naked_asm!(
        "push rdi",
        "push rsi",
        "push rsi", // The third push aligns the stack.
        "call {note}",
        "pop rsi",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        note = sym note,
    )
}

/// Notes the flag, and returns the address of the next `dlopen`.
extern "C" fn note(_path: *const c_char, flags: c_int) -> usize {
    if flags & libc::RTLD_NOLOAD == 0 {
        IS_DEEP_BOUND.set(flags & libc::RTLD_DEEPBIND != 0);
    }
    real_dlopen()
}

/// Warns if a library has just been loaded with the flag, and can reach the driver. The handle must be open.
pub unsafe fn warn_if_deep_bound(library: *mut c_void) {
    if IS_DEEP_BOUND.take() {
        let _shield = Shield::raise();
        // SAFETY: the caller vouches for the handle.
        if let Some(path) = unsafe { gpu_user(library) }.filter(|_| startup::has_share()) {
            warn_once!(
                "{path:?} was loaded with RTLD_DEEPBIND, so the share does not limit its calls to CUDA"
            );
        }
    }
}
