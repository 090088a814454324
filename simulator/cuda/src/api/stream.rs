//! Creating, destroying, querying and waiting for streams.

use aliquot_simulator::abi::Out;

use crate::base::error::{Error, Result, require};
use crate::base::handle::Handle;
use crate::ops::wait;
use crate::state::driver;
use crate::state::stream::{Kind, Stream};

const CU_STREAM_NON_BLOCKING: u32 = 1;

fn context_of(stream: Handle) -> Result<Handle> {
    let mut driver = driver::lock()?;
    let stream = driver.resolve_stream(stream)?;
    Ok(driver.streams[&stream].context)
}

exports! {
    fn cuStreamCreate @ 2000 | cuStreamCreateWithPriority @ 5050 (stream: Out<Handle>, flags: u32) {
        let mut driver = driver::lock()?;
        let (context, handle) = (driver.current_context()?, driver.new_handle());
        stream.set(handle)?;
        let kind = if flags & CU_STREAM_NON_BLOCKING == 0 { Kind::Blocking } else { Kind::NonBlocking };
        driver.streams.insert(handle, Stream::new(context, kind));
        Ok(())
    }

    fn cuStreamDestroy @ 2000 | cuStreamDestroy_v2 @ 4000 (stream: Handle) {
        let mut driver = driver::lock()?;
        let position = driver.streams.remove(&stream).ok_or(Error::InvalidHandle)?.capture;
        if let Some(position) = position.filter(|position| driver.captures[&position.capture].origin == stream) {
            driver.remove_capture(position.capture);
        }
        Ok(())
    }

    fn cuStreamGetCtx @ 9020 | cuStreamGetCtx_ptsz @ 9020 (stream: Handle, context: Out<Handle>) {
        Ok(context.set(context_of(stream)?)?)
    }

    fn cuStreamGetCtx_v2 @ 12050 | cuStreamGetCtx_v2_ptsz @ 12050
        (stream: Handle, context: Out<Handle>, green: Out<Handle>) {
        // The caller may pass null for the green context.
        let _ = green.set(0);
        Ok(context.set(context_of(stream)?)?)
    }

    fn cuStreamSynchronize @ 2000 | cuStreamSynchronize_ptsz @ 7000 (stream: Handle) {
        wait::synchronize_stream(stream)
    }

    fn cuStreamQuery @ 2000 | cuStreamQuery_ptsz @ 7000 (stream: Handle) {
        let mut driver = driver::lock()?;
        let stream = driver.resolve_stream(stream)?;
        let end = driver.query_stream(stream)?;
        require(driver.time_left(end) == 0, Error::NotReady)
    }
}
