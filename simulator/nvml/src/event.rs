//! Event sets, through which a program hears of Xid errors. A waiting thread polls the machine's log of Xids.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use aliquot_simulator::Xid;
use aliquot_simulator::abi::Out;

use crate::error::{Error, Result};
use crate::export::machine;
use crate::handle::{Device, NO_MIG_INSTANCE};

/// This is the event type of an Xid.
const XID: u64 = 8;
/// A program may also register for the two kinds of ECC error, but they never occur.
const SUPPORTED: u64 = 1 | 2 | XID;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Maps each card that a set has registered to the index, in the log, of the first Xid that is not yet delivered.
type Set = BTreeMap<usize, usize>;

static SETS: Mutex<BTreeMap<usize, Set>> = Mutex::new(BTreeMap::new());
static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(1);

/// Mirrors the fields that the first version of `nvmlEventSetWait` writes.
#[repr(C)]
struct EventV1 {
    device: Device,
    kind: u64,
    code: u64,
}

/// Mirrors `nvmlEventData_t`.
#[repr(C)]
struct Event {
    start: EventV1,
    mig_instances: [u32; 2],
}

fn sets() -> MutexGuard<'static, BTreeMap<usize, Set>> {
    SETS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the oldest Xid that a set has yet to deliver, and marks it as delivered.
fn take_next(set: &mut Set, xids: &[Xid]) -> Option<Xid> {
    let is_due = |(index, xid): &(usize, &Xid)| set.get(&xid.card).is_some_and(|from| index >= from);
    let (index, &xid) = xids.iter().enumerate().find(is_due)?;
    set.insert(xid.card, index + 1);
    Some(xid)
}

/// Blocks until a set has an Xid to deliver, or the timeout passes.
fn wait(set: usize, timeout_ms: u32) -> Result<EventV1> {
    let deadline = Instant::now() + Duration::from_millis(timeout_ms.into());
    loop {
        let xids = machine()?.xids();
        if let Some(Xid { card, code }) =
            take_next(sets().get_mut(&set).ok_or(Error::InvalidArgument)?, &xids)
        {
            return Ok(EventV1 { device: Device::of_card(card), kind: XID, code });
        }
        let left = deadline.checked_duration_since(Instant::now()).ok_or(Error::Timeout)?;
        std::thread::sleep(left.min(POLL_INTERVAL));
    }
}

exports! {
    fn nvmlEventSetCreate (set: Out<usize>) {
        machine()?;
        let handle = NEXT_HANDLE.fetch_add(1, Ordering::Relaxed);
        set.set(handle)?;
        sets().insert(handle, Set::new());
        Ok(())
    }

    fn nvmlEventSetFree (set: usize) {
        machine()?;
        sets().remove(&set).map(drop).ok_or(Error::InvalidArgument)
    }

    fn nvmlDeviceGetSupportedEventTypes (device: Device, kinds: Out<u64>) { device.reply(kinds, SUPPORTED) }

    fn nvmlDeviceRegisterEvents (device: Device, kinds: u64, set: usize) {
        let (card, logged) = (device.card()?, machine()?.xids().len());
        if kinds & !SUPPORTED != 0 {
            return Err(Error::NotSupported);
        }
        let mut sets = sets();
        let set = sets.get_mut(&set).ok_or(Error::InvalidArgument)?;
        if kinds & XID != 0 {
            set.entry(card).or_insert(logged);
        }
        Ok(())
    }

    fn nvmlEventSetWait (set: usize, event: Out<EventV1>, timeout_ms: u32) {
        event.require()?;
        Ok(event.set(wait(set, timeout_ms)?)?)
    }

    fn nvmlEventSetWait_v2 (set: usize, event: Out<Event>, timeout_ms: u32) {
        event.require()?;
        Ok(event.set(Event { start: wait(set, timeout_ms)?, mig_instances: [NO_MIG_INSTANCE; 2] })?)
    }
}
