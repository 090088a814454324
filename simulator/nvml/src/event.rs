//! Event sets, through which Xids arrive.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use aliquot_simulator::Xid;
use aliquot_simulator::abi::Out;

use crate::device::Device;
use crate::export::{Error, Result, machine};

const XID: u64 = 8;
/// The two kinds of ECC error can be listened for, and never come.
const SUPPORTED: u64 = 1 | 2 | XID;
const NO_MIG_INSTANCE: u32 = u32::MAX;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// For each card that a set listens to, the place in the machine's Xids from which it has yet to hear.
type Set = BTreeMap<usize, usize>;

static SETS: Mutex<BTreeMap<usize, Set>> = Mutex::new(BTreeMap::new());
static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(1);

#[repr(C)]
struct EventV1 {
    device: Device,
    kind: u64,
    code: u64,
}

/// `nvmlEventData_t`.
#[repr(C)]
struct Event {
    start: EventV1,
    mig_instances: [u32; 2],
}

fn sets() -> MutexGuard<'static, BTreeMap<usize, Set>> {
    SETS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn take_next(set: &mut Set, xids: &[Xid]) -> Option<Xid> {
    let is_due = |(place, xid): &(usize, &Xid)| set.get(&xid.card).is_some_and(|from| place >= from);
    let (place, &xid) = xids.iter().enumerate().find(is_due)?;
    set.insert(xid.card, place + 1);
    Some(xid)
}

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

    fn nvmlDeviceGetSupportedEventTypes (device: Device, kinds: Out<u64>) { device.answer(kinds, SUPPORTED) }

    fn nvmlDeviceRegisterEvents (device: Device, kinds: u64, set: usize) {
        let (card, heard) = (device.card()?, machine()?.xids().len());
        if kinds & !SUPPORTED != 0 {
            return Err(Error::NotSupported);
        }
        let mut sets = sets();
        let set = sets.get_mut(&set).ok_or(Error::InvalidArgument)?;
        if kinds & XID != 0 {
            set.entry(card).or_insert(heard);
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
