//! A context, with the memory, queued work and limits that belong to it.

use aliquot_simulator::ContextId;

use crate::base::handle::Handle;
use crate::state::heap::Heap;
use crate::state::stream::Queue;

/// Holds a live context.
pub struct Context {
    /// The context's identity in the shared machine.
    pub id: ContextId,
    pub device: i32,
    pub heap: Heap,
    pub queue: Queue,
    pub limits: Limits,
    /// For a green context, this is the primary context, which owns whatever is allocated in the green one.
    pub parent: Option<Handle>,
    /// The usage count that `cuCtxAttach` raises and `cuCtxDetach` lowers.
    pub attached: u32,
}

/// Tracks a device's primary context, which keeps its handle even while it is inactive.
pub struct Primary {
    pub handle: Handle,
    /// The number of retains that have not been released.
    pub retained: u32,
}

/// Holds a context's two limits that take memory: each thread's stack, and the heap for `malloc` in kernels.
#[derive(Clone, Copy)]
pub struct Limits {
    pub stack: Limit,
    pub heap: Limit,
}

/// Holds one limit.
#[derive(Clone, Copy)]
pub struct Limit {
    /// The limit in bytes, as `cuCtxGetLimit` returns it.
    pub value: u64,
    /// The memory that has been taken from the card because the limit is above its default.
    pub extra_bytes: u64,
}

impl Limits {
    /// A new context has these limits. Their memory is part of the context's own size.
    pub const DEFAULT: Self =
        Self { stack: Limit { value: 1024, extra_bytes: 0 }, heap: Limit { value: 8 << 20, extra_bytes: 0 } };
}
