//! Tracks memory pools. A pool counts by what it has reserved from the card, and not by what is allocated from it.
//!
//! The allocations are tracked too. They predict when a pool must grow, and they stand in for the size of a pool
//! that the driver does not report.

use aliquot_share::Bytes;
use rustc_hash::FxHashMap;

use super::page::{PAGE, whole_pages};
use crate::base::driver::cuda::PoolHandle;

/// Pools on real cards grow in steps of this size. If a driver reports sizes in a smaller step, that step is used.
const LARGEST_STEP: u64 = 32 << 20;

/// Identifies a pool on one card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PoolId {
    /// A pool whose handle is known.
    Named(PoolHandle),
    /// The card's memory for the allocation nodes of graphs.
    Graphs,
    /// All pools that the driver cannot be asked about, such as destroyed pools that still have allocations.
    Unknown,
}

#[derive(Default)]
struct Pool {
    reserved: u64,
    used: u64,
    /// Whether the driver reported this pool's size when it was last asked.
    is_reported: bool,
}

/// Holds a process's pools on one card.
#[derive(Default)]
pub struct Pools {
    all: FxHashMap<PoolId, Pool>,
    /// The pool and the size of each allocation, by address.
    live: FxHashMap<u64, (PoolId, u64)>,
    total: u64,
    /// The bitwise OR of every size that the driver has reported. Its lowest set bit is the step of growth.
    sizes_seen: u64,
}

impl Pools {
    pub fn total(&self) -> u64 {
        self.total
    }

    /// Returns the pools that a trim may shrink, which include every pool whose size the driver does not report.
    pub fn with_idle_memory(&self) -> impl Iterator<Item = PoolId> {
        let has_idle = |(_, pool): &(_, &Pool)| !pool.is_reported || pool.reserved >= pool.used + self.step();
        self.all.iter().filter(has_idle).map(|(&id, _)| id)
    }

    /// Counts memory whose free is queued in a stream, since the driver holds it until the stream gets there.
    pub fn add_queued_free(&mut self, size: Bytes) {
        self.all.entry(PoolId::Unknown).or_default().reserved += size.0;
    }

    /// Stops counting idle memory in unknown pools. Call it after the program has waited for the card.
    pub fn clear_unknown(&mut self) {
        self.all.entry(PoolId::Unknown).and_modify(|pool| pool.reserved = 0);
    }

    /// Starts to track a pool, if it is new.
    pub fn open(&mut self, id: PoolId) {
        self.all.entry(id).or_default();
    }

    pub fn size_at(&self, address: u64) -> Option<Bytes> {
        self.live.get(&address).map(|&(_, size)| Bytes(size))
    }

    /// Returns how much a pool grows to serve `size`, if it can reuse all its idle memory.
    pub fn least_growth(&self, id: PoolId, size: Bytes) -> Bytes {
        let idle = self.all.get(&id).map_or(0, |pool| pool.reserved.saturating_sub(pool.used));
        rounded(size.0.saturating_sub(idle), if self.sizes_seen == 0 { PAGE } else { self.step() })
    }

    /// Returns how much a pool grows to serve `size`, if it can reuse none of its idle memory.
    pub fn most_growth(&self, size: Bytes) -> Bytes {
        rounded(size.0, self.step())
    }

    pub fn add(&mut self, id: PoolId, address: u64, size: Bytes) {
        self.remove(address);
        self.live.insert(address, (id, size.0));
        self.all.entry(id).or_default().used += size.0;
    }

    pub fn remove(&mut self, address: u64) -> Option<(PoolId, Bytes)> {
        let (id, size) = self.live.remove(&address)?;
        self.all.entry(id).and_modify(|pool| pool.used -= size);
        Some((id, Bytes(size)))
    }

    /// Moves a destroyed pool's memory to the unknown pool. Its allocations live on, while the driver may give
    /// its handle to a new pool.
    pub fn destroy(&mut self, id: PoolId) {
        let Some(Pool { reserved, used, .. }) = self.all.remove(&id) else { return };
        self.live.values_mut().filter(|(pool, _)| *pool == id).for_each(|(pool, _)| *pool = PoolId::Unknown);
        let unknown = self.all.entry(PoolId::Unknown).or_default();
        (unknown.reserved, unknown.used) = (unknown.reserved + reserved, unknown.used + used);
    }

    /// Updates each pool's size from `ask`, and returns whether `ask` knew them all. A pool that `ask` does not
    /// know is sized by its live allocations, and gets smaller only if `may_shrink` is set.
    pub fn refresh(&mut self, may_shrink: bool, ask: impl Fn(PoolId) -> Option<Bytes>) -> bool {
        let mut knew_all = true;
        for (&id, pool) in &mut self.all {
            let reported = ask(id).map(|reserved| reserved.0);
            self.sizes_seen |= reported.unwrap_or(0);
            pool.is_reported = reported.is_some();
            knew_all &= pool.is_reported;
            let kept = if may_shrink { 0 } else { pool.reserved };
            pool.reserved = reported.unwrap_or(whole_pages(Bytes(pool.used)).0.max(kept));
        }

        self.total = self.all.values().map(|pool| pool.reserved).sum();
        knew_all
    }

    /// Stops tracking the unknown pool if it is empty. Until then each refresh also queries NVML, because the
    /// pool's last free may still be under way.
    pub fn forget_emptied(&mut self) {
        self.all.retain(|&id, pool| id != PoolId::Unknown || pool.reserved > 0);
    }

    fn step(&self) -> u64 {
        1 << (self.sizes_seen | LARGEST_STEP).trailing_zeros()
    }
}

fn rounded(size: u64, step: u64) -> Bytes {
    Bytes(size.checked_next_multiple_of(step).unwrap_or(u64::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    const POOL: PoolId = PoolId::Graphs;

    #[test]
    fn growth_is_predicted_in_the_steps_that_the_driver_has_shown() {
        for (reserved, least) in [(64, 32), (62, 10)] {
            let mut pools = Pools::default();
            pools.add(POOL, 1, Bytes::from_mib(60));
            pools.refresh(false, |_| Some(Bytes::from_mib(reserved)));
            assert_eq!(pools.least_growth(POOL, Bytes::from_mib(2)).mib(), 0);
            assert_eq!(pools.least_growth(POOL, Bytes::from_mib(11)).mib(), least);
        }
    }

    #[test]
    fn a_pool_of_unknown_size_keeps_what_was_freed_until_it_may_have_shrunk() {
        let mut pools = Pools::default();
        pools.add(POOL, 1, Bytes(PAGE));
        assert!(!pools.refresh(false, |_| None));
        pools.remove(1);
        pools.refresh(false, |_| None);
        assert_eq!(pools.total(), PAGE);
        pools.refresh(true, |_| None);
        assert_eq!(pools.total(), 0);
    }
}
