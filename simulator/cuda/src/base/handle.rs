//! The handles by which a program refers to the driver's objects.

use aliquot_simulator::Nanos;
use rustc_hash::FxHashMap;

/// Identifies an object. The program sees an opaque pointer, but it is only a number that is never reused.
pub type Handle = usize;

/// Holds the objects of one type by their handles.
pub type Table<T> = FxHashMap<Handle, T>;

/// Names a point in one context's queued work, which a thread can wait for.
#[derive(Clone, Copy)]
pub struct Fence {
    pub context: Handle,
    /// The value that the context's clock has at that point. The clock runs only while the context is on the card.
    pub reading: Nanos,
}
