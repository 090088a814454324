//! Takes memory for a context's stacks and for its kernels' heap.
//!
//! As on a real card, the stacks change size as soon as their limit is set, and the heap at the next launch.

use crate::base::error::{Error, Result, require};
use crate::base::handle::Handle;
use crate::ops::device::THREADS_PER_MULTIPROCESSOR;
use crate::state::context::{Limit, Limits};
use crate::state::driver::Driver;

/// CUDA allows a thread this many bytes of stack.
const MAX_STACK: u64 = 512 << 10;

impl Driver {
    /// Applies a context's limits before the launch of a kernel whose threads each need `stack` bytes.
    pub fn apply_limits(&mut self, context: Handle, stack: u64) -> Result {
        let limits = self.context(context)?.limits;
        if stack > limits.stack.value {
            self.set_stack_limit(context, stack)?;
        }
        let extra = limits.heap.value.saturating_sub(Limits::DEFAULT.heap.value);
        self.context(context)?.limits.heap.extra_bytes = self.resize_extra(context, limits.heap, extra)?;
        Ok(())
    }

    /// Gives every thread that the card can hold a stack of `stack` bytes.
    pub fn set_stack_limit(&mut self, context: Handle, stack: u64) -> Result {
        require(stack <= MAX_STACK, Error::InvalidValue)?;
        let threads = u64::from(self.machine().settings().multiprocessors) * THREADS_PER_MULTIPROCESSOR;
        let extra = stack.saturating_sub(Limits::DEFAULT.stack.value) * threads;
        let old = self.context(context)?.limits.stack;
        let extra_bytes = self.resize_extra(context, old, extra)?;
        self.context(context)?.limits.stack = Limit { value: stack, extra_bytes };
        Ok(())
    }

    /// Changes the extra memory of `limit` to `bytes`, in whole pages, and returns the rounded size.
    fn resize_extra(&mut self, context: Handle, limit: Limit, bytes: u64) -> Result<u64> {
        let bytes = self.whole_pages(bytes)?;
        let id = self.context(context)?.id;
        self.resize_in_context(id, limit.extra_bytes, bytes)?;
        Ok(bytes)
    }
}
