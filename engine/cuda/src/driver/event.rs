//! Waiting for a point in the stream, rather than for all of it.

use std::ptr::null_mut;

use cudarc::driver::sys;

use super::{Gpu, Stream, call};
use crate::Result;

pub struct Event(sys::CUevent);

impl Gpu {
    pub(crate) fn event(&self) -> Result<Event> {
        let mut event = null_mut();
        call!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
        Ok(Event(event))
    }

    /// Makes the event stand for everything that has been queued on the stream so far.
    pub(crate) fn mark(&self, stream: Stream, event: &Event) -> Result<()> {
        call!(cuEventRecord(event.0, self.handle(stream)))
    }

    /// Holds back what is queued on the stream from now on, until the event has happened.
    pub(crate) fn wait_for(&self, stream: Stream, event: &Event) -> Result<()> {
        call!(cuStreamWaitEvent(self.handle(stream), event.0, 0))
    }
}

impl Event {
    /// Returns at once if the event was never marked.
    pub fn wait(&self) -> Result<()> {
        call!(cuEventSynchronize(self.0))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        call!(cuEventDestroy_v2(self.0)).ok();
    }
}
