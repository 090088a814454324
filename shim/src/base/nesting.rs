//! Tells whether a thread is inside a hook. The driver, a profiler or a signal handler may call one hooked function
//! from inside another, and only the outer call counts.
//!
//! A flag would not do. A signal handler can leave a hook with `siglongjmp`, and the flag would then exempt all the
//! thread's later calls from the share. So the outer hook puts a [`Mark`] on the stack, and a call is nested only if
//! that mark is still there, above it.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ptr::null;

const PATTERN: i32 = 0x6e65_7374;

thread_local! {
    static OUTER: Cell<*const Mark> = const { Cell::new(null()) };
}

/// Marks a hook's frame on the stack.
pub struct Mark(i32);

impl Mark {
    #[inline(always)]
    pub fn new() -> Self {
        Self(PATTERN)
    }

    /// Makes this the thread's outer hook until [`Self::leave`], or returns `false` if the thread is in one already.
    #[inline(always)]
    pub fn enter(&self) -> bool {
        let outer = OUTER.replace(self);
        outer.is_null() || self.takes_over_from(outer)
    }

    #[inline(always)]
    pub fn leave(&self) {
        OUTER.set(null());
    }

    #[cold]
    #[inline(never)]
    fn takes_over_from(&self, outer: *const Self) -> bool {
        let is_nested = self.is_inside(outer);
        if is_nested {
            OUTER.set(outer);
        }
        !is_nested
    }

    fn is_inside(&self, outer: *const Self) -> bool {
        // SAFETY: the address is on this thread's stack, and any bytes there are a valid number.
        let is_intact = unsafe { (&raw const (*outer).0).read_volatile() } == PATTERN;
        is_intact && (std::ptr::from_ref(self) < outer || is_on_signal_stack())
    }
}

/// Returns whether this thread is inside a hook, and so may hold any of the shim's locks.
#[inline(never)]
pub fn is_in_hook() -> bool {
    let outer = OUTER.get();
    !outer.is_null() && Mark::new().is_inside(outer)
}

/// Notes that this thread is leaving its hook without returning from it.
#[cfg(not(test))]
pub fn abandon_hook() {
    OUTER.set(null());
}

/// Runs a long wait as if outside the hook, since that is where a signal most likely lands. No lock may be held.
pub fn outside_hook(wait: impl FnOnce()) {
    let outer = OUTER.replace(null());
    wait();
    OUTER.set(outer);
}

fn is_on_signal_stack() -> bool {
    let mut stack = MaybeUninit::<libc::stack_t>::zeroed();
    // SAFETY: the structure is valid for writing, and zeroes are a valid value should the call fail.
    unsafe {
        libc::sigaltstack(null(), stack.as_mut_ptr());
        stack.assume_init().ss_flags & libc::SS_ONSTACK != 0
    }
}
