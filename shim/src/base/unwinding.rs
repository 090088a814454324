//! Lets the program unwind through the shim's frames, as `pthread_cancel`, `pthread_exit` and C++ exceptions do.
//!
//! Rust would catch such an unwinding, and abort the process. It finds what to catch and to drop in a frame by asking
//! for the frame's table, so the linker sends that question here (see `build.rs`). Unless the shim itself is panicking,
//! the answer is that there is no table. The thread then leaves the hook as it would with `siglongjmp`.

use std::ffi::c_void;

use super::nesting;

// A Rust function with this name would be exported.
std::arch::global_asm!(
    ".pushsection .text",
    ".globl __wrap__Unwind_GetLanguageSpecificData",
    ".hidden __wrap__Unwind_GetLanguageSpecificData",
    "__wrap__Unwind_GetLanguageSpecificData: jmp {}",
    ".popsection",
    sym table_of,
);

unsafe extern "C" {
    fn __real__Unwind_GetLanguageSpecificData(frame: *mut c_void) -> *const c_void;
}

unsafe extern "C" fn table_of(frame: *mut c_void) -> *const c_void {
    if std::thread::panicking() {
        // SAFETY: the frame comes from the shim's own unwinder.
        return unsafe { __real__Unwind_GetLanguageSpecificData(frame) };
    }
    // The program's clean-up handlers come next, and their calls to the driver must count.
    nesting::abandon_hook();
    std::ptr::null()
}
