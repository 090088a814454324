//! What CUDA keeps for each thread: its identity, its stack of contexts and its capture mode.

use std::cell::{Cell, RefCell};

use crate::base::handle::Handle;

/// Identifies a thread of this process.
pub type Thread = libc::pthread_t;

/// This `CUstreamCaptureMode` forbids unsafe calls in all threads while a capture is open.
pub const CAPTURE_MODE_GLOBAL: u32 = 0;
/// This `CUstreamCaptureMode`, the highest, allows unsafe calls during a capture.
pub const CAPTURE_MODE_RELAXED: u32 = 2;

thread_local! {
    static CONTEXT_STACK: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
    /// `cuThreadExchangeStreamCaptureMode` sets this mode.
    pub static CAPTURE_MODE: Cell<u32> = const { Cell::new(CAPTURE_MODE_GLOBAL) };
}

/// Returns the calling thread.
pub fn this_thread() -> Thread {
    // SAFETY: `pthread_self` has no preconditions.
    unsafe { libc::pthread_self() }
}

/// Returns the context on top of the calling thread's stack. That context may have been destroyed.
pub fn top_context() -> Option<Handle> {
    with_stack(|stack| stack.last().copied())
}

/// Makes `context` the calling thread's current context.
pub fn push_context(context: Handle) {
    let _ = CONTEXT_STACK.try_with(|stack| stack.borrow_mut().push(context));
}

/// Removes and returns the calling thread's current context.
pub fn pop_context() -> Option<Handle> {
    with_stack(Vec::pop)
}

/// Removes the calling thread's current context if it is `context`.
pub fn pop_context_if_current(context: Handle) {
    with_stack(|stack| stack.pop_if(|top| *top == context));
}

/// Runs `action` on the stack. An exiting thread can call CUDA after its stack is gone, and then gets `None`.
fn with_stack<T>(action: impl FnOnce(&mut Vec<Handle>) -> Option<T>) -> Option<T> {
    CONTEXT_STACK.try_with(|stack| action(&mut stack.borrow_mut())).ok().flatten()
}
