//! The unit of time in the limiter and the mapped files: whole nanoseconds, which fit in one atomic word.

/// A length of time, or an instant on the monotonic clock, in nanoseconds.
pub type Nanos = u64;

/// One microsecond.
pub const MICROSECOND: Nanos = 1_000;
/// One millisecond.
pub const MILLISECOND: Nanos = 1_000_000;
/// One second.
pub const SECOND: Nanos = 1_000_000_000;
