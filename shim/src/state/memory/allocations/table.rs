//! A hash table whose keys are addresses. `linear` uses it, because with the standard table the allocation hook
//! would run twice as many instructions.

/// No allocation or page has this address.
const EMPTY: u64 = u64::MAX;
/// The table grows when a third of its slots are in use.
const SLOTS_PER_ENTRY: usize = 3;

/// Maps addresses to values, by open addressing with linear probing.
pub struct Table<V> {
    /// The number of slots is a power of two, and some are always empty.
    slots: Box<[(u64, V)]>,
    /// A hash is shifted right by this many bits to give an index.
    shift: u32,
    /// How many more entries fit before the table must grow.
    spare: usize,
}

impl<V: Copy + Default> Default for Table<V> {
    fn default() -> Self {
        Self::with_slots(64)
    }
}

impl<V: Copy + Default> Table<V> {
    fn with_slots(count: usize) -> Self {
        let slots = vec![(EMPTY, V::default()); count].into();
        Self { slots, shift: u64::BITS - count.ilog2(), spare: count / SLOTS_PER_ENTRY }
    }

    pub fn entries(&self) -> impl Iterator<Item = (u64, V)> {
        self.slots.iter().copied().filter(|&(key, _)| key != EMPTY)
    }

    /// Returns the key's value, and first inserts the default value if the key is new.
    #[inline(always)]
    pub fn entry(&mut self, key: u64) -> &mut V {
        let index = self.find(key).unwrap_or_else(|gap| self.fill(gap, key));
        &mut self.slot(index).1
    }

    /// Applies `change` to the key's value, and removes the entry if `change` returns `true`. Returns the changed
    /// value, or `None` if the key is absent.
    #[inline(always)]
    pub fn remove_if(&mut self, key: u64, change: impl FnOnce(&mut V) -> bool) -> Option<V> {
        let index = self.find(key).ok()?;
        let is_gone = change(&mut self.slot(index).1);
        let value = self.slot(index).1;
        if is_gone {
            (self.slot(index).0, self.spare) = (EMPTY, self.spare + 1);
            if self.slot(self.after(index)).0 != EMPTY {
                self.close_gap(index);
            }
        }
        Some(value)
    }

    /// Returns the key's slot, or as an error the empty slot where the key belongs.
    #[inline(always)]
    fn find(&mut self, key: u64) -> Result<usize, usize> {
        let mut index = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> self.shift) as usize;
        loop {
            match self.slot(index).0 {
                EMPTY => return Err(index),
                found if found == key => return Ok(index),
                _ => index = self.after(index),
            }
        }
    }

    #[inline(always)]
    fn fill(&mut self, gap: usize, key: u64) -> usize {
        let gap = if self.spare == 0 { self.grow(key) } else { gap };
        (*self.slot(gap), self.spare) = ((key, V::default()), self.spare - 1);
        gap
    }

    #[inline(always)]
    fn slot(&mut self, index: usize) -> &mut (u64, V) {
        // SAFETY: every index is a hash that `shift` has cut to size, or comes from `after`.
        unsafe { self.slots.get_unchecked_mut(index) }
    }

    #[inline(always)]
    fn after(&self, index: usize) -> usize {
        (index + 1) & (self.slots.len() - 1)
    }

    /// Reinserts the entries that follow a newly emptied slot, because a search would stop there and miss them.
    #[inline(never)]
    fn close_gap(&mut self, gap: usize) {
        let mut index = self.after(gap);
        while self.slots[index].0 != EMPTY {
            let (Ok(place) | Err(place)) = self.find(self.slots[index].0);
            self.slots.swap(index, place);
            index = self.after(index);
        }
    }

    /// Doubles the table, and returns the empty slot where `key` now belongs.
    #[cold]
    fn grow(&mut self, key: u64) -> usize {
        let old = std::mem::replace(self, Self::with_slots(2 * self.slots.len()));
        old.entries().for_each(|(key, value)| *self.entry(key) = value);
        self.find(key).unwrap_or_else(|gap| gap)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn the_table_agrees_with_a_standard_map() {
        let mut random = fastrand::Rng::with_seed(1);
        let keys = Vec::from_iter((0..500).map(|_| random.u64(..)));
        let (mut table, mut standard) = (Table::<u32>::default(), BTreeMap::new());
        for _ in 0..100_000 {
            let key = *random.choice(&keys).unwrap();
            if random.bool() {
                *table.entry(key) += 1;
                *standard.entry(key).or_default() += 1;
            } else {
                assert_eq!(table.remove_if(key, |_| true), standard.remove(&key));
            }
        }
        assert_eq!(BTreeMap::from_iter(table.entries()), standard);
    }
}
