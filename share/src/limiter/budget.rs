//! The fast path of a launch.
//!
//! A thread takes a small batch of card time from the limiter, as its *budget*. It spends that on short launches
//! whose estimates it has cached, with no lock, no clock and no call to the driver. It reports what it spent when it
//! next asks the limiter. The limiter can *recall* all budgets, which makes every thread ask again.

use std::cell::Cell;

use crate::model::time::Nanos;

/// A thread's cache of estimates has 2 to the power of `SET_BITS` sets, of `WAYS` entries each.
const SET_BITS: u32 = 10;
const WAYS: usize = 4;
/// Multipliers for hashing. They are odd, and otherwise arbitrary.
const MIXERS: [u64; 5] = [
    0x9e37_79b9_7f4a_7c15,
    0xc2b2_ae3d_27d4_eb4f,
    0xff51_afd7_ed55_8ccd,
    0xd6e8_feb8_6659_fd93,
    0xa076_1d64_78bd_642f,
];

/// A hash of a launch's code, grid and block. Two launches with one hash would only share an estimate.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Shape(u64);

impl Shape {
    /// Hashes a launch. A graph has no grid or block, so pass zeroes for those.
    #[inline(always)]
    pub fn new(code: usize, [x, y, z]: [u32; 3], block: [u32; 3]) -> Self {
        let threads = block[0].wrapping_add(block[1] << 11).wrapping_add(block[2] << 22);
        let first = (u64::from(x) << 32 | u64::from(threads)).wrapping_mul(MIXERS[1]);
        let second = u64::from(y.wrapping_add(z << 16)).wrapping_mul(MIXERS[2]);
        Self((code as u64).wrapping_add(first).wrapping_add(second))
    }
}

/// What the limiter lets a thread launch without asking.
#[derive(Clone, Copy, Debug, Default)]
pub struct Grant {
    /// The total weight of the launches that the thread may make.
    pub batch: Nanos,
    /// The weight of a launch like the one just admitted, or `None` if such a launch must always ask.
    pub weight: Option<Nanos>,
    /// What such a launch costs.
    pub cost: Nanos,
}

impl Grant {
    /// The grant for a process that has no limit.
    pub const UNLIMITED: Self = Self { batch: 1, weight: Some(0), cost: 0 };
}

/// What a thread has launched without asking.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spent {
    /// When the thread got its batch.
    pub since: Nanos,
    /// How much of the batch the thread used.
    pub weight: Nanos,
    /// The card time of its launches.
    pub cost: Nanos,
    /// The number of launches.
    pub launches: u64,
}

/// The cached estimate of one kind of launch.
#[derive(Clone, Copy, Default)]
struct Entry {
    tag: u64,
    cost: u32,
    weight: u16,
    card: u16,
}

/// Weights are kept in units of this many nanoseconds, so that an entry fits in 16 bytes.
const WEIGHT_UNIT: Nanos = 16;
/// Launches are counted in the high bits of their total cost, so that one addition serves both.
const ONE_LAUNCH: u64 = 1 << 40;

/// One set of a four-way set-associative cache. It fills one cache line.
#[repr(align(64))]
#[derive(Default)]
struct Set([Cell<Entry>; WAYS]);

/// One thread's batch and its cache of estimates. A launch touches only the first cache line and one set.
#[repr(C)]
pub struct LocalBudget {
    /// What is left of the batch, in units of `WEIGHT_UNIT`.
    left: Cell<u64>,
    /// The cost and the number of the launches so far. See `ONE_LAUNCH`.
    tally: Cell<u64>,
    /// The shape of the previous launch.
    previous: Cell<u64>,
    /// A hash of `scope`, which is mixed into every tag.
    salt: Cell<u64>,
    /// The batch is valid only while the process's count of recalls still has this value.
    recalls: Cell<u64>,
    scope: Cell<(u64, u64)>,
    card: Cell<u16>,
    /// When the batch was granted, and its size.
    granted: Cell<(Nanos, u64)>,
    sets: [Set; 1 << SET_BITS],
}

impl LocalBudget {
    /// Returns an empty budget. It is built on the heap, because a program's thread may have a small stack.
    pub fn boxed() -> Box<Self> {
        // SAFETY: every field is made of integers, for which zero is valid.
        unsafe { Box::new_zeroed().assume_init() }
    }

    /// Does the same as [`Self::boxed`], but returns `None` if there is no memory.
    pub fn try_boxed() -> Option<Box<Self>> {
        // SAFETY: as in `boxed`. The memory is from the global allocator, with the layout that a box expects.
        unsafe {
            let budget = std::alloc::alloc_zeroed(std::alloc::Layout::new::<Self>()).cast::<Self>();
            (!budget.is_null()).then(|| Box::from_raw(budget))
        }
    }

    /// Subtracts a launch from the batch. Returns false if the thread must ask the limiter instead.
    #[inline(always)]
    pub fn spend(&self, shape: Shape, stream: u64, recalls: u64) -> bool {
        let Some(Entry { cost, weight, card, .. }) = self.find(self.tag(shape, stream)) else { return false };
        let is_good = self.recalls.get() == recalls && self.card.get() == card;
        if !is_good || self.left.get() <= weight.into() {
            return false;
        }
        self.left.set(self.left.get() - u64::from(weight));
        self.tally.set(self.tally.get().wrapping_add(ONE_LAUNCH + u64::from(cost)));
        self.previous.set(shape.0);
        true
    }

    /// Returns a hash of this launch's shape and the previous launch's.
    ///
    /// One kernel with one grid can multiply matrices of many sizes. The launch before it shows where it is in the
    /// model, and so which size it has.
    #[inline(always)]
    pub fn variant(&self, shape: Shape) -> u64 {
        shape.0.wrapping_add(self.previous.get().wrapping_mul(MIXERS[3]))
    }

    /// Sets the thread's current context, and the epoch that changes whenever handles may be reused. Cached entries
    /// are found only in the scope in which they were made.
    pub fn set_scope(&self, context: u64, epoch: u64) {
        self.salt.set(context.wrapping_mul(MIXERS[1]).wrapping_add(epoch.wrapping_mul(MIXERS[2])));
        self.scope.set((context, epoch));
    }

    /// Returns the context of the current scope.
    #[inline(always)]
    pub fn context(&self) -> u64 {
        self.scope.get().0
    }

    /// Ends the batch. Returns the index of its card, and what was launched from it.
    pub fn take_spent(&self) -> (usize, Spent) {
        let ((since, granted), tally) = (self.granted.take(), self.tally.take());
        let weight = (granted - self.left.take()) * WEIGHT_UNIT;
        (
            self.card.get().into(),
            Spent { since, weight, cost: tally % ONE_LAUNCH, launches: tally / ONE_LAUNCH },
        )
    }

    /// Starts a batch after a launch that had to ask. `recalls` is the count from before it asked.
    pub fn grant(&self, now: Nanos, (shape, stream): (Shape, u64), card: usize, grant: Grant, recalls: u64) {
        let weight = grant.weight.and_then(|weight| u16::try_from(weight.div_ceil(WEIGHT_UNIT)).ok());
        let cost = u32::try_from(grant.cost).unwrap_or(u32::MAX);
        let tag = self.tag(shape, stream);
        self.store(tag, weight.map(|weight| Entry { tag, cost, weight, card: card as u16 }));
        self.left.set(grant.batch.div_ceil(WEIGHT_UNIT));
        self.granted.set((now, self.left.get()));
        self.card.set(card as u16);
        self.recalls.set(recalls);
        self.previous.set(shape.0);
    }

    /// Returns whether [`Self::remember`] was given this value in the current scope. It is the fast path of the other
    /// driver calls that the CUDA runtime makes for each launch.
    #[inline(always)]
    pub fn knows(&self, fact: u64, epoch: u64) -> bool {
        self.scope.get().1 == epoch && self.find(self.salted(fact)).is_some()
    }

    /// Caches a value for [`Self::knows`].
    pub fn remember(&self, fact: u64) {
        let tag = self.salted(fact);
        self.store(tag, Some(Entry { tag, weight: u16::MAX, card: u16::MAX, cost: 0 }));
    }

    #[inline(always)]
    fn tag(&self, shape: Shape, stream: u64) -> u64 {
        self.salted(self.variant(shape).wrapping_add(stream.wrapping_mul(MIXERS[4])))
    }

    #[inline(always)]
    fn salted(&self, hash: u64) -> u64 {
        (hash ^ self.salt.get()).wrapping_mul(MIXERS[0])
    }

    #[inline(always)]
    fn set_of(&self, tag: u64) -> &[Cell<Entry>; WAYS] {
        &self.sets[(tag >> (u64::BITS - SET_BITS)) as usize].0
    }

    #[inline(always)]
    fn find(&self, tag: u64) -> Option<Entry> {
        self.set_of(tag).iter().map(Cell::get).find(|entry| entry.tag == tag)
    }

    /// Puts an entry first in its set and evicts the oldest, or with `None` removes the entry that has this tag.
    fn store(&self, tag: u64, entry: Option<Entry>) {
        let set = self.set_of(tag);
        let others = set.each_ref().map(Cell::get).into_iter().filter(|other| other.tag != tag);
        let mut entries = entry.into_iter().chain(others);
        set.iter().for_each(|way| way.set(entries.next().unwrap_or_default()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRANT: Grant = Grant { batch: 4000, weight: Some(1600), cost: 1000 };

    /// Returns a budget whose last two launches had this shape.
    fn after_two(shape: Shape) -> Box<LocalBudget> {
        let budget = LocalBudget::boxed();
        (0..2).for_each(|_| budget.grant(9, (shape, 0), 3, GRANT, 1));
        budget
    }

    #[test]
    fn a_batch_covers_launches_until_it_is_used_up_and_reports_them() {
        let shape = Shape::new(64, [1; 3], [32, 1, 1]);
        let budget = after_two(shape);
        assert_eq!([(); 3].map(|()| budget.spend(shape, 0, 1)), [true, true, false]);
        let (card, Spent { since, weight, cost, launches }) = budget.take_spent();
        assert_eq!((card, since, weight, cost, launches), (3, 9, 3200, 2000, 2));
        assert!(!budget.spend(shape, 0, 1));
    }

    #[test]
    fn a_launch_must_ask_after_any_change() {
        let [shape, other] = [1, 2].map(|blocks| Shape::new(64, [blocks, 1, 1], [32, 1, 1]));
        let budget = after_two(shape);
        assert!(!budget.spend(other, 0, 1) && !budget.spend(shape, 8, 1) && !budget.spend(shape, 0, 2));
        budget.set_scope(1, 0);
        assert!(!budget.spend(shape, 0, 1));

        let budget = after_two(shape);
        budget.grant(9, (shape, 0), 3, Grant { weight: None, ..GRANT }, 1);
        assert!(!budget.spend(shape, 0, 1), "it has become long");
        let budget = after_two(shape);
        budget.grant(9, (other, 0), 3, GRANT, 1);
        assert!(!budget.spend(shape, 0, 1), "it follows another launch");
    }
}
