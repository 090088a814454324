//! Memory pools, from which stream-ordered allocations and graphs draw. `ops::pool` grows and trims them.

use rustc_hash::FxHashMap;

use crate::base::handle::{Fence, Handle, Table};
use crate::state::heap::Heap;

/// Holds one pool.
#[derive(Default)]
pub struct Pool {
    /// The pool's device, or `None` for a pool of host memory.
    pub device: Option<i32>,
    /// The bytes that the pool has taken from the card.
    pub reserved: u64,
    /// The bytes of its live allocations.
    pub used: u64,
    /// The position and size of each free that the program has not waited for. The pool can reuse that memory,
    /// but cannot give it back to the card.
    pub pending_frees: Vec<(Fence, u64)>,
    /// The pool keeps up to this many bytes when the program waits for the card.
    pub release_threshold: u64,
    /// Whether the program has destroyed the pool. It lives on until its allocations are freed.
    pub is_destroyed: bool,
}

/// Names the pools that each device has without the program creating them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Role {
    Default,
    /// `cuMemAllocAsync` uses this pool. It is the default one until the program sets another.
    Current,
    /// Graphs allocate from this pool.
    Graphs,
}

/// Holds all pools and their allocations.
#[derive(Default)]
pub struct Pools {
    pub by_handle: Table<Pool>,
    /// The pool that has each role on each device.
    pub by_role: FxHashMap<(Option<i32>, Role), Handle>,
    /// The pool and the size of each live allocation, by its address.
    pub allocations: FxHashMap<u64, (Handle, u64)>,
    /// This heap only supplies addresses. The pools account for the memory.
    pub addresses: Option<Heap>,
}

impl Pools {
    /// Returns whether a live allocation starts at `address`.
    pub fn is_live(&self, address: u64) -> bool {
        self.allocations.contains_key(&address)
    }

    /// Returns whether `pool` is the one from which some device's graphs allocate.
    pub fn is_for_graphs(&self, pool: Handle) -> bool {
        self.by_role.iter().any(|(&(_, role), &handle)| role == Role::Graphs && handle == pool)
    }
}
