//! Replaces `dlsym`, through which most programs reach the driver, so that it returns hooks.
//!
//! The C library's `dlsym` reads its return address to learn which library is calling, and that decides what
//! `RTLD_NEXT` and `RTLD_DEFAULT` mean. A wrapper that called it would make every look-up seem to come from the shim.
//! So this `dlsym` is written in assembly and leaves no stack frame: it chooses a function, and jumps to it.

use std::ffi::{CStr, c_char, c_void};

use super::declare::Hook;
use super::lookup;
use crate::base::loader::{objects, real_dlsym};

#[unsafe(naked)]
#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, allow(dead_code))]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    std::arch::naked_asm!(
        "mov rdx, [rsp]", // The return address becomes a third argument, both for `choose` and after the jump.
        "push rdi",
        "push rsi",
        "push rdx",
        "call {choose}",
        "pop rdx",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        choose = sym choose,
    )
}

/// Returns the hook for a name, which must be a C string.
unsafe fn hook_named(name: *const c_char) -> Option<&'static Hook> {
    // SAFETY: the caller of `dlsym` passes a C string.
    lookup::by_name(unsafe { CStr::from_ptr(name) }.to_bytes())
}

/// Returns the address of the function that should handle a look-up: [`look_up_hooked`] if the result may have to be
/// a hook, and otherwise the real `dlsym`. `caller` is the address that `dlsym` will return to.
unsafe extern "C" fn choose(handle: *mut c_void, name: *const c_char, caller: usize) -> usize {
    // SAFETY: the arguments are those of `dlsym`.
    let may_need_hook = unsafe { hook_named(name) }.is_some_and(|hook| {
        // SAFETY: the arguments are those of `dlsym`.
        let is_first_definition =
            || unsafe { real_dlsym()(libc::RTLD_DEFAULT, name) } as usize == hook.address();
        match handle {
            libc::RTLD_DEFAULT => is_first_definition(),
            // The shim cannot search from the caller's position, so it handles only a search that would reach the hook.
            libc::RTLD_NEXT => objects::distance(caller, hook.address())
                .is_some_and(|steps| steps == 1 || is_first_definition()),
            _ => true,
        }
    });
    if may_need_hook { look_up_hooked as *const () as usize } else { real_dlsym() as usize }
}

/// Finds what the loader would find without the shim. If that is the driver's function, it returns the hook instead.
/// A name that the driver lacks therefore stays undefined, even though the shim exports it.
unsafe extern "C" fn look_up_hooked(handle: *mut c_void, name: *const c_char, caller: usize) -> *mut c_void {
    // SAFETY: the arguments are those of `dlsym`. The real `dlsym` runs last, so `dlerror` reports its result.
    unsafe {
        // `black_box` prevents a tail call, which would make `RTLD_NEXT` start from the caller instead of the shim.
        let search = |handle| std::hint::black_box(real_dlsym()(handle, name));
        let Some((hook, driver)) = hook_named(name).map(|hook| (hook.address(), hook.real.address())) else {
            return search(handle);
        };
        let mut found = search(handle);
        if found as usize == hook {
            // If the caller was loaded with `dlopen`, its default search also covers its own dependencies.
            let caller = (handle == libc::RTLD_DEFAULT).then(|| objects::handle_of(caller)).flatten();
            found = search(libc::RTLD_NEXT);
            if let Some(caller) = caller.filter(|_| found.is_null()) {
                found = search(caller);
            }
        }
        if Some(found as usize) == driver { hook as *mut c_void } else { found }
    }
}
