//! Lets a program that was built with AddressSanitizer start.
//!
//! GCC's runtime for it refuses to start unless it is the first library, in case an earlier one replaces `malloc`. A
//! preloaded library always comes earlier, and the shim replaces nothing that the sanitizer needs.

use std::ffi::c_char;

/// The runtime calls this for its default options. A program's own definition, and its variable, still come first.
#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, allow(dead_code))]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}
