//! The allocation and free nodes of each graph, from which `ops::memory::graphs` predicts what a launch will take.
//! Graphs that have no such nodes are not recorded.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use aliquot_share::Bytes;
use rustc_hash::FxHashMap;

use super::account::Account;
use super::allocations::{Allocations, PoolId};
use crate::base::driver::cuda::{Graph, Stream};
use crate::base::lock::{Leaf, Mutex, RwLock};

/// Describes a node that allocates or frees memory when its graph runs.
#[derive(Clone, Copy)]
pub enum Node {
    Allocate { account: &'static Account, address: u64, size: Bytes },
    Free { address: u64 },
}

/// Says how much memory one launch or allocation needs from a pool.
#[derive(Clone, Copy)]
pub struct Demand {
    /// The need if the nodes run in order and reuse each other's memory.
    pub least: Bytes,
    /// The need if no node reuses another's memory.
    pub most: Bytes,
}

/// Holds one graph's memory nodes, in the order in which they were added. A clone is cheap.
#[derive(Clone, Default)]
pub struct MemoryNodes {
    nodes: Arc<Vec<Node>>,
    /// The identity of the stream on which the graph was last launched.
    pub last_stream: Arc<Mutex<Leaf, Option<u64>>>,
}

impl MemoryNodes {
    pub fn has_frees(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node, Node::Free { .. }))
    }

    /// Returns what a launch needs on the card of `card_account`, which now holds `allocations`.
    pub fn demand(&self, card_account: &Account, allocations: &Allocations) -> Demand {
        let mut sizes = FxHashMap::default();
        let (mut in_use, mut peak, mut sum) = (0_i128, 0, 0_u64);
        for &node in self.nodes.iter() {
            match node {
                // An allocation that an earlier launch left needs nothing more. Either the driver frees it first,
                // or the launch fails.
                Node::Allocate { account, address, size }
                    if std::ptr::eq(account, card_account)
                        && allocations.pools.size_at(address).is_none() =>
                {
                    sizes.insert(address, size);
                    in_use += i128::from(size.0);
                    peak = peak.max(in_use);
                    sum = sum.saturating_add(size.0);
                }
                Node::Allocate { .. } => {}
                Node::Free { address } => {
                    let size = sizes.remove(&address).or(allocations.pools.size_at(address));
                    in_use -= i128::from(size.unwrap_or_default().0);
                }
            }
        }
        Demand { least: Bytes(peak.try_into().unwrap_or(u64::MAX)), most: Bytes(sum) }
    }

    /// Records in `allocations` what a launch has allocated and freed on the card of `card_account`.
    pub fn apply(&self, card_account: &Account, allocations: &mut Allocations) {
        for &node in self.nodes.iter() {
            match node {
                Node::Allocate { account, address, size } if std::ptr::eq(account, card_account) => {
                    allocations.pools.add(PoolId::Graphs, address, size)
                }
                Node::Allocate { .. } => {}
                Node::Free { address } => drop(allocations.pools.remove(address)),
            }
        }
    }
}

/// Names something that has memory nodes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum GraphKey {
    /// A graph or an executable graph.
    Graph(Graph),
    /// An open capture, by the driver's number for it.
    Capture(u64),
}

impl GraphKey {
    /// Names the capture that `stream` is part of. If the driver does not number captures, all count as one.
    pub fn capture_on(stream: Stream) -> Self {
        Self::Capture(stream.capture_id().unwrap_or(0))
    }
}

/// Holds the memory nodes of all graphs and captures.
#[derive(Default)]
pub struct Graphs {
    /// The graph that each capture adds to, if the program named one when the capture began.
    pub capture_targets: Mutex<Leaf, FxHashMap<GraphKey, Graph>>,
    nodes: RwLock<Leaf, FxHashMap<GraphKey, MemoryNodes>>,
    /// Lets a launch see that no graph has ever had memory nodes, without taking the lock.
    has_any: AtomicBool,
}

impl Graphs {
    pub fn get(&self, graph: Graph) -> Option<MemoryNodes> {
        self.has_any.load(Relaxed).then(|| self.nodes.read().get(&GraphKey::Graph(graph)).cloned())?
    }

    pub fn add(&self, key: GraphKey, node: Node) {
        self.extend(key, &[node]);
    }

    pub fn remove(&self, key: GraphKey) -> Option<MemoryNodes> {
        self.has_any.load(Relaxed).then(|| self.nodes.write().remove(&key))?
    }

    /// Moves the nodes of `from` to the end of those of `to`.
    pub fn move_nodes(&self, from: GraphKey, to: Graph) {
        if let Some(moved) = self.remove(from) {
            self.extend(GraphKey::Graph(to), &moved.nodes);
        }
    }

    /// Replaces the nodes of `to` with a copy of those of `from`.
    pub fn copy_nodes(&self, from: Graph, to: Graph) {
        self.remove(GraphKey::Graph(to));
        if let Some(copied) = self.get(from) {
            self.extend(GraphKey::Graph(to), &copied.nodes);
        }
    }

    fn extend(&self, key: GraphKey, nodes: &[Node]) {
        self.has_any.store(true, Relaxed);
        Arc::make_mut(&mut self.nodes.write().entry(key).or_default().nodes).extend(nodes);
    }
}
