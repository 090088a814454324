//! The shim's own name for a context. Allocations and captures use it to say which context owns them.

/// Identifies a context. The driver reuses a destroyed context's handle, but an ID is never reused. A green context
/// has the ID of the primary context that it is part of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ContextId(pub u64);
