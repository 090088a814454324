//! The memory objects whose handles do not say which card they are on, and so cannot be kept in a card's account.

use std::sync::atomic::AtomicBool;

use rustc_hash::FxHashMap;

use super::blocks::Blocks;
use super::graphs::Graphs;
use crate::base::driver::cuda::{Placement, PoolHandle};
use crate::base::lock::{Leaf, Mutex, RwLock};
use crate::state::lock_order;

/// Holds a process's pools, blocks, graphs and imports.
#[derive(Default)]
pub struct Handles {
    /// Where each pool's memory is.
    pub pools: RwLock<Leaf, FxHashMap<PoolHandle, Placement>>,
    /// Whether the process has ever used a pool. If not, a wait for the card need not query any pool's size.
    pub has_used_pools: AtomicBool,
    pub blocks: Mutex<lock_order::Blocks, Blocks>,
    pub graphs: Graphs,
    /// How many times each import is open, by address or handle.
    pub imports: Mutex<lock_order::Imports, FxHashMap<u64, u32>>,
}
