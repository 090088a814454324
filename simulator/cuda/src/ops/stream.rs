//! Works out when work in a stream can start, and when it ends.
//!
//! Work in one stream runs in order. The streams of a context overlap, except that the legacy stream and the
//! blocking streams wait for each other.

use aliquot_simulator::Nanos;

use crate::base::error::{Error, Result, require};
use crate::base::export;
use crate::base::handle::{Fence, Handle};
use crate::base::thread::this_thread;
use crate::state::driver::Driver;
use crate::state::stream::{Kind, Stream};

const CU_STREAM_LEGACY: Handle = 1;
const CU_STREAM_PER_THREAD: Handle = 2;

impl Driver {
    /// Returns the key in `streams` for a handle from the program, which may name one of the default streams.
    ///
    /// The other methods take only handles that have been resolved in this way.
    pub fn resolve_stream(&mut self, handle: Handle) -> Result<Handle> {
        let (thread, kind) = match handle {
            0 if export::in_per_thread_variant() => (Some(this_thread()), Kind::Blocking),
            CU_STREAM_PER_THREAD => (Some(this_thread()), Kind::Blocking),
            0 | CU_STREAM_LEGACY => (None, Kind::Legacy),
            _ => return require(self.streams.contains_key(&handle), Error::InvalidHandle).map(|()| handle),
        };
        // A default stream is created when it is first used.
        let (context, unused) = (self.current_context()?, self.new_handle());
        let handle = *self.context(context)?.queue.default_streams.entry(thread).or_insert(unused);
        self.streams.entry(handle).or_insert(Stream::new(context, kind));
        Ok(handle)
    }

    /// Returns the point after which new work in a stream can start.
    pub fn end_of_stream(&mut self, resolved: Handle) -> Result<Fence> {
        self.check_legacy_stream_use(resolved)?;
        let Stream { context, kind, end, .. } = self.streams[&resolved];
        let queue = &self.context(context)?.queue;
        let end_of_other_streams = match kind {
            Kind::Legacy => queue.blocking_end,
            Kind::Blocking => queue.legacy_end,
            Kind::NonBlocking => 0,
        };
        Ok(Fence { context, reading: end.max(end_of_other_streams) })
    }

    /// Holds back a stream's later work until its context's clock reaches `reading`.
    pub fn extend_stream(&mut self, resolved: Handle, reading: Nanos) -> Result {
        let stream = self.stream(resolved);
        stream.end = stream.end.max(reading);
        let Stream { context, kind, end, .. } = *stream;
        let queue = &mut self.context(context)?.queue;
        queue.end = queue.end.max(end);
        match kind {
            Kind::Legacy => queue.legacy_end = end,
            Kind::Blocking => queue.blocking_end = queue.blocking_end.max(end),
            Kind::NonBlocking => {}
        }
        Ok(())
    }

    /// Returns the end of a stream for a call that waits for it or queries it, which a capture may forbid.
    pub fn query_stream(&mut self, resolved: Handle) -> Result<Fence> {
        if let Some(position) = self.streams[&resolved].capture {
            return Err(self.invalidate_capture(position.capture, Error::CaptureUnsupported));
        }
        let end = self.end_of_stream(resolved)?;
        self.check_unsafe_call()?;
        Ok(end)
    }

    /// Returns the card time that a context still needs to reach `fence`. A destroyed context needs none.
    pub fn time_left(&self, fence: Fence) -> Nanos {
        let context = self.contexts.get(&fence.context);
        context.map_or(0, |context| fence.reading.saturating_sub(self.machine().session().clock(context.id)))
    }
}
