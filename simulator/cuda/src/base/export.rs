//! The `exports!` macro, with which `api` declares each C function once.
//!
//! A declaration gives both an exported symbol and an entry in the table that `cuGetProcAddress` searches.

use std::cell::Cell;
use std::sync::LazyLock;

use crate::base::error::{Error, Result};
use crate::base::fault;
use crate::base::machine::machine;

/// Describes one exported variant of a function, such as `cuMemAlloc_v2`.
pub struct Export {
    pub name: &'static str,
    /// The first CUDA version for which `cuGetProcAddress` returns this variant.
    pub since: i32,
    pub address: fn() -> usize,
}

/// Defines exported functions, and lists them in the calling module's `EXPORTS`.
///
/// Each declaration has the form `fn name @ version | other_name @ version (arguments) { body }`. Its names
/// share the body, which returns a `Result`. The version is the CUDA release that introduced the name. A
/// declaration may leave out trailing arguments that it does not read, because the C caller cleans them up.
macro_rules! exports {
    ($(fn $($name:ident @ $since:literal)|+ ($($arguments:tt)*) $body:block)*) => {
        $(exports!(@variants [$($name)+] ($($arguments)*) $body);)*

        pub const EXPORTS: &[$crate::base::export::Export] = &[$($($crate::base::export::Export {
            name: stringify!($name),
            since: $since,
            address: || $name as *const () as usize,
        }),+),*];
    };
    (@variants [$($name:ident)+] $arguments:tt $body:block) => {
        $(
            #[unsafe(no_mangle)]
            extern "C" fn $name $arguments -> u32 {
                $crate::base::export::enter(stringify!($name), || $body)
            }
        )+
    };
}

thread_local! {
    static IN_PER_THREAD_VARIANT: Cell<bool> = const { Cell::new(false) };
}

/// Returns whether the variant with this name takes stream 0 to mean the calling thread's own default stream.
pub fn is_per_thread(name: &str) -> bool {
    name.ends_with("_ptsz") || name.ends_with("_ptds")
}

/// Returns whether the export that this thread is running is a per-thread variant.
pub fn in_per_thread_variant() -> bool {
    IN_PER_THREAD_VARIANT.get()
}

/// Returns whether the machine's settings allow the export with this name.
pub fn is_supported(name: &str) -> bool {
    machine().is_none_or(|machine| machine.settings().supports(name))
}

/// Runs the body of the export `name`, applies any injected fault, and returns the `CUresult`.
#[inline]
pub fn enter(name: &'static str, body: impl FnOnce() -> Result) -> u32 {
    // Most runs inject nothing, and this flag saves them from comparing names on every call.
    static HAS_FAULTS: LazyLock<bool> = LazyLock::new(|| {
        fault::HANGING_FUNCTION.is_some()
            || machine().is_some_and(|machine| !machine.settings().unsupported.is_empty())
    });
    let has_faults = *HAS_FAULTS;
    if has_faults && !is_supported(name) {
        return Error::NotSupported as u32;
    }
    IN_PER_THREAD_VARIANT.set(is_per_thread(name));
    let outcome = body();
    if has_faults {
        fault::hang_if_asked(name);
    }
    outcome.map_or_else(|error| error as u32, |()| 0)
}
