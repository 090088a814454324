//! The table of blocks, which are the physical memory of CUDA's virtual memory API (`cuMemCreate`).
//!
//! A block belongs to no context. The driver frees it when its last handle is released and its last mapping is
//! unmapped. The table mirrors that count: it holds one `Arc<Block>` for each handle and for each mapping.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rustc_hash::FxHashMap;

use super::account::Account;

/// Says which process a block is charged to.
pub enum Origin {
    /// This process created the block, and `account` tracks it under `number`.
    Own {
        account: &'static Account,
        number: u64,
        /// Whether the block has been exported or bound. It may then outlive the references that the shim sees.
        is_shared: AtomicBool,
    },
    /// Another process created the block.
    Imported { handle: u64 },
}

/// Stands for one of the driver's blocks, and lives as long as this process has a reference to it.
pub struct Block {
    pub origin: Origin,
    /// Runs when the last reference is dropped, to stop charging for the block.
    pub on_drop: fn(&Origin),
}

impl Drop for Block {
    fn drop(&mut self) {
        (self.on_drop)(&self.origin);
    }
}

/// Describes a range of addresses that is mapped to a block.
pub struct Mapping {
    pub size: u64,
    pub block: Arc<Block>,
}

/// Holds a process's references to blocks.
#[derive(Default)]
pub struct Blocks {
    /// The mappings, by their first address.
    pub mappings: BTreeMap<u64, Mapping>,
    /// The references by handle. A handle has several if the program has retained it.
    references: FxHashMap<u64, Vec<Arc<Block>>>,
    created: u64,
}

impl Blocks {
    /// Returns a number for a new block. The driver reuses a handle while the old block may still be mapped.
    pub fn new_number(&mut self) -> u64 {
        self.created += 1;
        self.created
    }

    pub fn add_reference(&mut self, handle: u64, block: Arc<Block>) {
        self.references.entry(handle).or_default().push(block);
    }

    pub fn take_reference(&mut self, handle: u64) -> Option<Arc<Block>> {
        let references = self.references.get_mut(&handle)?;
        let taken = references.pop();
        if references.is_empty() {
            self.references.remove(&handle);
        }
        taken
    }

    pub fn with_handle(&self, handle: u64) -> Option<Arc<Block>> {
        self.references.get(&handle)?.last().cloned()
    }

    pub fn mapped_at(&self, address: u64) -> Option<Arc<Block>> {
        let (start, mapping) = self.mappings.range(..=address).next_back()?;
        (address - start < mapping.size).then(|| Arc::clone(&mapping.block))
    }
}
