//! One thread-local pointer that can be read without a function call. `ops/compute/budget.rs` keeps the
//! thread's budget in it.
//!
//! In a shared library, `thread_local!` calls `__tls_get_addr`. A hook would have to save a launch's eleven
//! arguments around that call, which would be a third of the hot path.

use std::arch::{asm, global_asm};
use std::ffi::c_void;

use once_cell::race::OnceBox;

global_asm!(
    ".pushsection .tbss,\"awT\",@nobits",
    ".balign 8",
    ".globl aliquot_thread_slot",
    ".hidden aliquot_thread_slot",
    "aliquot_thread_slot: .zero 8",
    ".popsection",
);

/// Returns the pointer, which is null until this thread sets it.
#[inline(always)]
pub fn get<T>() -> *const T {
    let value;
    // SAFETY: this is how the x86-64 ABI reads a thread-local word of a library that is loaded at start-up.
    unsafe {
        asm!(
            "mov {0}, qword ptr [rip + aliquot_thread_slot@GOTTPOFF]",
            "mov {0}, qword ptr fs:[{0}]",
            out(reg) value,
            options(nostack, preserves_flags, readonly, pure),
        );
    }
    value
}

/// Has `handler` called with `value` when this thread ends, and returns whether that could be arranged. Every caller
/// must pass the same handler.
///
/// Unlike the destructor of a `thread_local!`, it does not run in `exit`, which a signal handler may call at any point.
pub fn at_thread_end(handler: unsafe extern "C" fn(*mut c_void), value: *mut c_void) -> bool {
    static KEY: OnceBox<libc::pthread_key_t> = OnceBox::new();
    // SAFETY: the key is valid for writing, and the library with the handler is never unloaded.
    unsafe {
        let create = || {
            let mut key = Box::new(0);
            if libc::pthread_key_create(&mut *key, Some(handler)) == 0 { Ok(key) } else { Err(()) }
        };
        KEY.get_or_try_init(create).is_ok_and(|&key| libc::pthread_setspecific(key, value) == 0)
    }
}

pub fn set<T>(value: *const T) {
    // SAFETY: this is how the x86-64 ABI writes a thread-local word of a library that is loaded at start-up.
    unsafe {
        asm!(
            "mov {offset}, qword ptr [rip + aliquot_thread_slot@GOTTPOFF]",
            "mov qword ptr fs:[{offset}], {value}",
            offset = out(reg) _,
            value = in(reg) value,
            options(nostack, preserves_flags),
        );
    }
}
