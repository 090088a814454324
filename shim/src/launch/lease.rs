//! The hot path of a launch. A thread that holds a lease launches known, short kernels with no lock,
//! no clock and no call to the driver, and pays for them when it next asks.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use aliquot_share::ledger::MAX_CARDS;
use aliquot_share::pacing::{Lease, Nanos};

use super::slot;
use crate::card::Card;
use crate::context;
use crate::driver::cuda::{ContextHandle, Stream};
use crate::tenant::loaded_tenant;

const TABLE_BITS: u32 = 10;
/// Odd, and otherwise arbitrary.
const MIXERS: [u64; 4] =
    [0x9e37_79b9_7f4a_7c15, 0xc2b2_ae3d_27d4_eb4f, 0xff51_afd7_ed55_8ccd, 0xd6e8_feb8_6659_fd93];

/// A thread's leases are good while this is as it was when they were granted.
static RECALLS: AtomicU64 = AtomicU64::new(1);

/// One kind of launch on one stream.
#[derive(Clone, Copy, Default)]
struct Entry {
    tag: u64,
    weight: u32,
    price: u32,
    card: usize,
}

#[derive(Default)]
struct Credit {
    left: Cell<Nanos>,
    granted: Cell<Nanos>,
    cost: Cell<Nanos>,
}

struct Leases {
    recalls: Cell<u64>,
    /// Stands for the epoch and the current context in every tag.
    salt: Cell<u64>,
    epoch: Cell<u64>,
    credits: [Credit; MAX_CARDS],
    table: [Cell<Entry>; 1 << TABLE_BITS],
}

/// Pays what a thread owes when it ends.
struct Holder(Box<Leases>);

thread_local! {
    static HOLDER: Holder = Holder::new();

}

#[inline(always)]
fn with_leases<T>(action: impl FnOnce(&Leases) -> T) -> Option<T> {
    // SAFETY: it points into this thread's holder, which clears it when dropped.
    unsafe { slot::get::<Leases>().as_ref() }.map(action)
}

impl Holder {
    fn new() -> Self {
        let holder = Self(Box::new(Leases {
            recalls: Cell::default(),
            salt: Cell::default(),
            epoch: Cell::default(),
            credits: Default::default(),
            table: std::array::from_fn(|_| Cell::default()),
        }));
        slot::set::<Leases>(&*holder.0);
        holder
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        end();
        slot::set::<Leases>(std::ptr::null());
    }
}

impl Leases {
    #[inline(always)]
    fn entry(&self, tag: u64) -> (u64, &Cell<Entry>) {
        let salted = (tag ^ self.salt.get()).wrapping_mul(MIXERS[0]);
        (salted, &self.table[(salted >> (u64::BITS - TABLE_BITS)) as usize])
    }

    fn season(&self) {
        let context = ContextHandle::current().unwrap_or_default().unwrap_or_default().0 as u64;
        self.salt.set(context.wrapping_mul(MIXERS[1]).wrapping_add(self.epoch.get().wrapping_mul(MIXERS[2])));
    }
}

/// Stands for a kind of launch on a stream. Two with one tag would only share a price.
#[inline(always)]
pub fn tag(function: usize, [x, y, z]: [u32; 3], block: [u32; 3], stream: Stream) -> u64 {
    let threads = block[0].wrapping_add(block[1] << 11).wrapping_add(block[2] << 22);
    let shape = [u64::from(x) << 32 | u64::from(threads), u64::from(y.wrapping_add(z << 16))];
    let parts = [stream.0 as u64, shape[0], shape[1]].into_iter().zip(&MIXERS[1..]);
    parts.fold(function as u64, |tag, (part, mixer)| tag.wrapping_add(part.wrapping_mul(*mixer)))
}

/// Takes a launch off the thread's lease, if it has one that covers it.
#[inline(always)]
pub fn spend(tag: u64) -> bool {
    with_leases(|leases| {
        let (salted, entry) = leases.entry(tag);
        let Entry { tag, weight, price, card } = entry.get();
        let credit = &leases.credits[card % MAX_CARDS];
        let is_good = tag == salted && leases.recalls.get() == RECALLS.load(Relaxed);
        let Some(left) = credit.left.get().checked_sub(weight.into()).filter(|_| is_good) else {
            return false;
        };
        credit.left.set(left);
        credit.cost.set(credit.cost.get() + Nanos::from(price));
        true
    }) == Some(true)
}

/// Has every thread ask before its next launch.
pub fn recall() {
    RECALLS.fetch_add(1, SeqCst);
}

/// For when the thread's current context may have changed.
pub fn note_context() {
    with_leases(Leases::season);
}

/// Ends the thread's leases, and pays for what it launched on them.
pub fn end() {
    for card in loaded_tenant().into_iter().flat_map(|tenant| tenant.cards_in_use()) {
        if let (Some(pace), (_, cost @ 1..)) = (card.pace(), take_used(card)) {
            pace.report(cost);
        }
    }
}

/// Ends the thread's lease on a card, and gives the weight and the cost of what it launched on it.
pub fn take_used(card: &Card) -> (Nanos, Nanos) {
    let take = |Credit { left, granted, cost }: &Credit| (granted.take() - left.take(), cost.take());
    with_leases(|leases| take(&leases.credits[card.id.index()])).unwrap_or_default()
}

/// A launch that has had to ask, and may be granted a lease.
pub struct Renewal(u64);

impl Renewal {
    /// It comes first, so that a recall during the launch is not missed.
    pub fn begin(tag: u64) -> Self {
        let _ = HOLDER.try_with(|Holder(leases)| {
            let recalls = RECALLS.load(SeqCst);
            if leases.recalls.replace(recalls) != recalls {
                leases
                    .credits
                    .iter()
                    .for_each(|credit| credit.granted.set(credit.granted.get() - credit.left.take()));
            }
            leases.epoch.set(context::epoch());
            leases.season();
        });
        Self(tag)
    }

    pub fn grant(&self, card: &Card, lease: Lease) {
        self.write(card.id.index(), lease);
    }

    pub fn grant_endless_if(&self, has_no_policy: bool) {
        if has_no_policy {
            self.write(0, Lease::ENDLESS);
        }
    }

    fn write(&self, card: usize, Lease { length, weight, price }: Lease) {
        with_leases(|leases| {
            let (tag, entry) = leases.entry(self.0);
            let small = |time| u32::try_from(time).unwrap_or(u32::MAX);
            entry.set(Entry { tag, weight: weight.map_or(u32::MAX, small), price: small(price), card });
            leases.credits[card].left.set(length);
            leases.credits[card].granted.set(length);
        });
    }
}
