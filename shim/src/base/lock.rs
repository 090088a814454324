//! Locks that have a rank. A thread may take a lock only if it holds none of the same or a later rank, which
//! rules out deadlocks. The ranks themselves are in `state/lock_order.rs`.
//!
//! A debug build panics when a thread breaks that rule, even if the lock is free or is only tried. In a release
//! build the check is compiled out, and these are plain `parking_lot` and `once_cell` types.

#![allow(clippy::disallowed_types, reason = "these are the wrappers that the rest of the crate must use")]

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// Gives a lock its place in the lock order.
pub trait Rank {
    /// Locks at lower positions are taken first. No position may be higher than that of [`Leaf`].
    const POSITION: usize;
    /// The name that a report of a violation uses.
    const NAME: &str;
}

/// The last rank. A thread that holds a leaf lock takes no other lock.
pub enum Leaf {}

impl Rank for Leaf {
    const POSITION: usize = 15;
    const NAME: &str = "Leaf";
}

/// Declares one marker type for each rank, in the order in which the locks must be taken.
macro_rules! ranks {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        enum Position {
            $($name,)*
        }

        $(
            $(#[$doc])*
            pub enum $name {}

            impl $crate::base::lock::Rank for $name {
                const POSITION: usize = Position::$name as usize;
                const NAME: &str = stringify!($name);
            }
        )*
    };
}
pub(crate) use ranks;

const POSITIONS: usize = Leaf::POSITION + 1;

thread_local! {
    /// The name of each rank that this thread holds, by position. It has no destructor, so it still works in
    /// exit handlers and in the destructors of other thread-local values.
    static HELD: [Cell<Option<&'static str>>; POSITIONS] = const { [const { Cell::new(None) }; POSITIONS] };
}

/// Records that this thread holds a lock of rank `R`, until it is dropped.
struct Held<R: Rank>(PhantomData<R>);

impl<R: Rank> Held<R> {
    /// Checks the order. Call it before waiting for the lock, so that a mistake panics instead of hanging.
    #[inline(always)]
    fn new() -> Self {
        if cfg!(debug_assertions) {
            HELD.with(|held| {
                let this_and_later = &held[R::POSITION..];
                if let Some(later) = this_and_later.iter().find_map(Cell::get) {
                    panic!("lock order violated: taking {} while holding {later}", R::NAME);
                }
                this_and_later[0].set(Some(R::NAME));
            });
        }
        Self(PhantomData)
    }
}

impl<R: Rank> Drop for Held<R> {
    #[inline(always)]
    fn drop(&mut self) {
        if cfg!(debug_assertions) {
            HELD.with(|held| held[R::POSITION].set(None));
        }
    }
}

/// Wraps the guard `G` of a lock of rank `R`.
pub struct Guard<R: Rank, G> {
    _held: Held<R>,
    guard: G,
}

pub type MutexGuard<'a, R, T> = Guard<R, parking_lot::MutexGuard<'a, T>>;

impl<R: Rank, G> Guard<R, G> {
    #[inline(always)]
    fn take(lock: impl FnOnce() -> G) -> Self {
        Self { _held: Held::new(), guard: lock() }
    }

    fn try_take(try_lock: impl FnOnce() -> Option<G>) -> Option<Self> {
        Some(Self { _held: Held::new(), guard: try_lock()? })
    }
}

impl<R: Rank, G: Deref> Deref for Guard<R, G> {
    type Target = G::Target;

    #[inline(always)]
    fn deref(&self) -> &G::Target {
        &self.guard
    }
}

impl<R: Rank, G: DerefMut> DerefMut for Guard<R, G> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut G::Target {
        &mut self.guard
    }
}

/// Protects a `T` with a mutex of rank `R`.
pub struct Mutex<R, T>(parking_lot::Mutex<T>, PhantomData<R>);

impl<R: Rank, T> Mutex<R, T> {
    pub fn new(value: T) -> Self {
        Self(parking_lot::Mutex::new(value), PhantomData)
    }

    #[inline(always)]
    pub fn lock(&self) -> MutexGuard<'_, R, T> {
        Guard::take(
            #[inline(always)]
            || self.0.lock(),
        )
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, R, T>> {
        Guard::try_take(|| self.0.try_lock())
    }

    pub fn try_lock_for(&self, timeout: Duration) -> Option<MutexGuard<'_, R, T>> {
        Guard::try_take(|| self.0.try_lock_for(timeout))
    }

    /// Locks several mutexes of one rank. The caller must hold an earlier lock that keeps other threads from
    /// doing the same to any of them, because two threads could take them in different orders.
    pub fn lock_all<'a>(
        mutexes: impl Iterator<Item = &'a Self>,
    ) -> Guard<R, Vec<parking_lot::MutexGuard<'a, T>>>
    where
        Self: 'a,
    {
        Guard::take(|| mutexes.map(|mutex| mutex.0.lock()).collect())
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut()
    }
}

impl<R: Rank, T: Default> Default for Mutex<R, T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

/// Protects a `T` with a reader-writer lock of rank `R`. A thread must not even read it twice at once, because
/// a waiting writer would block the second read.
pub struct RwLock<R, T>(parking_lot::RwLock<T>, PhantomData<R>);

impl<R: Rank, T> RwLock<R, T> {
    pub fn new(value: T) -> Self {
        Self(parking_lot::RwLock::new(value), PhantomData)
    }

    #[inline]
    pub fn read(&self) -> Guard<R, parking_lot::RwLockReadGuard<'_, T>> {
        Guard::take(|| self.0.read())
    }

    pub fn try_read(&self) -> Option<Guard<R, parking_lot::RwLockReadGuard<'_, T>>> {
        Guard::try_take(|| self.0.try_read())
    }

    pub fn write(&self) -> Guard<R, parking_lot::RwLockWriteGuard<'_, T>> {
        Guard::take(|| self.0.write())
    }
}

impl<R: Rank, T: Default> Default for RwLock<R, T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

/// Holds a `T` that is made once. Other threads wait while one makes it, so making it counts as holding a lock
/// of rank `R`. A static must use `once_cell::race::OnceBox` instead, which a fork cannot leave locked.
pub struct OnceCell<R, T>(once_cell::sync::OnceCell<T>, PhantomData<R>);

impl<R: Rank, T> OnceCell<R, T> {
    pub const fn new() -> Self {
        Self(once_cell::sync::OnceCell::new(), PhantomData)
    }

    /// Returns the value if it has been made. It never waits, so any thread can call it at any time.
    #[inline(always)]
    pub fn get(&self) -> Option<&T> {
        self.0.get()
    }

    pub fn get_or_try_init<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
        let _held = Held::<R>::new();
        self.0.get_or_try_init(make)
    }

    /// Stores `value` unless the cell has a value already, and returns whether it did.
    pub fn set(&self, value: T) -> bool {
        let _held = Held::<R>::new();
        self.0.set(value).is_ok()
    }
}

/// Runs a piece of set-up once. It is no lock: a call that races with the first does not wait for it, because a child
/// that was forked meanwhile would wait for ever.
pub struct Once(AtomicBool);

impl Once {
    pub const fn new() -> Self {
        Self(AtomicBool::new(false))
    }

    pub fn call_once(&self, set_up: impl FnOnce()) {
        if !self.0.swap(true, Ordering::AcqRel) {
            set_up();
        }
    }
}

impl<R: Rank, T> Default for OnceCell<R, T> {
    fn default() -> Self {
        Self::new()
    }
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;

    ranks! {
        Outer,
        Inner,
    }

    fn locks() -> (Mutex<Outer, ()>, RwLock<Inner, ()>) {
        Default::default()
    }

    fn held() -> Vec<&'static str> {
        HELD.with(|held| held.iter().filter_map(Cell::get).collect())
    }

    #[test]
    fn locks_can_be_taken_in_order_and_released_in_any_order() {
        let (outer, inner) = locks();
        let (first, second) = (outer.lock(), inner.read());
        assert_eq!(held(), ["Outer", "Inner"]);
        drop(first);
        assert_eq!(held(), ["Inner"]);
        drop(second);
        assert!(outer.try_lock().is_some());
    }

    #[test]
    fn a_failed_attempt_holds_nothing() {
        let (outer, _) = locks();
        let _taken_elsewhere = outer.0.lock();
        assert!(outer.try_lock().is_none());
        assert!(held().is_empty());
    }

    #[test]
    #[should_panic = "taking Outer while holding Inner"]
    fn even_trying_an_earlier_lock_panics() {
        let (outer, inner) = locks();
        let _inner = inner.write();
        outer.try_lock();
    }

    #[test]
    #[should_panic = "taking Outer while holding Leaf"]
    fn no_lock_can_be_taken_under_a_leaf() {
        let (outer, _) = locks();
        let _ = OnceCell::<Leaf, ()>::new().get_or_try_init(|| outer.try_lock().map(drop).ok_or(()));
    }

    #[test]
    fn locks_that_another_thread_holds_do_not_count() {
        let (outer, inner) = locks();
        let _inner = inner.read();
        let held_there = std::thread::scope(|scope| scope.spawn(|| (outer.lock(), held()).1).join());
        assert_eq!(held_there.unwrap(), ["Outer"]);
    }

    #[test]
    #[should_panic = "taking Inner while holding Inner"]
    fn reading_twice_at_once_panics() {
        let (_, inner) = locks();
        let _first = inner.read();
        inner.read();
    }

    #[test]
    #[should_panic = "taking Outer while holding Inner"]
    fn making_a_value_counts_as_holding_its_lock() {
        let (outer, _) = locks();
        let _ = OnceCell::<Inner, ()>::new().get_or_try_init(|| outer.try_lock().map(drop).ok_or(()));
    }
}
