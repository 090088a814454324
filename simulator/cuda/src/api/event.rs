//! Creating, recording, querying and waiting for events.

use aliquot_simulator::abi::Out;

use crate::base::error::{Error, require};
use crate::base::handle::{Fence, Handle};
use crate::base::host_cost;
use crate::ops::wait;
use crate::state::driver;
use crate::state::event::{Event, EventState};

const CU_EVENT_DISABLE_TIMING: u32 = 2;

exports! {
    fn cuEventCreate @ 2000 (event: Out<Handle>, flags: u32) {
        let mut driver = driver::lock()?;
        let (context, handle) = (driver.current_context()?, driver.new_handle());
        event.set(handle)?;
        let has_timing = flags & CU_EVENT_DISABLE_TIMING == 0;
        driver.events.insert(handle, Event { context, has_timing, state: EventState::Unrecorded });
        Ok(())
    }

    fn cuEventDestroy @ 2000 | cuEventDestroy_v2 @ 4000 (event: Handle) {
        require(driver::lock()?.events.remove(&event).is_some(), Error::InvalidHandle)
    }

    fn cuEventRecord @ 2000 | cuEventRecord_ptsz @ 7000 | cuEventRecordWithFlags @ 11010
        | cuEventRecordWithFlags_ptsz @ 11010 (event: Handle, stream: Handle) {
        let has_timing = driver::lock()?.event(event)?.has_timing;
        host_cost::spend(if has_timing { host_cost::TIMED_RECORD } else { host_cost::UNTIMED_RECORD });
        let mut driver = driver::lock()?;
        let stream = driver.resolve_stream(stream)?;
        driver.record_event(event, stream)
    }

    fn cuEventQuery @ 2000 (event: Handle) {
        host_cost::spend(host_cost::QUERY);
        let mut driver = driver::lock()?;
        driver.count_event_call(event)?;
        require(!matches!(driver.query_event(event)?, EventState::Queued(_)), Error::NotReady)
    }

    fn cuEventSynchronize @ 2000 (event: Handle) {
        let mut driver = driver::lock()?;
        let EventState::Queued(reading) = driver.query_event(event)? else {
            return driver.trim_pools_after_wait();
        };
        let context = driver.event(event)?.context;
        drop(driver);
        wait::synchronize(Fence { context, reading })
    }

    fn cuEventElapsedTime @ 2000 | cuEventElapsedTime_v2 @ 12080
        (milliseconds: Out<f32>, start: Handle, end: Handle) {
        host_cost::spend(host_cost::QUERY);
        let mut driver = driver::lock()?;
        driver.count_event_call(end)?;
        let (start, end) = (driver.event_timestamp(start)?, driver.event_timestamp(end)?);
        // On an H200 an event takes 2.1 us of card time, but only two thirds of that fall before its timestamp.
        let length = end.abs_diff(start).saturating_sub(driver.machine().settings().event_ns / 3) as f32 / 1e6;
        Ok(milliseconds.set(if end < start { -length } else { length })?)
    }

    fn cuStreamWaitEvent @ 3020 | cuStreamWaitEvent_ptsz @ 7000 (stream: Handle, event: Handle, _flags: u32) {
        let mut driver = driver::lock()?;
        let stream = driver.resolve_stream(stream)?;
        let in_other_context = driver.make_stream_wait(stream, event)?;
        drop(driver);
        in_other_context.map_or(Ok(()), wait::wait_for)
    }
}
