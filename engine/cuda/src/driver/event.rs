//! Waiting for a point in the stream, rather than for all of it.

use std::ptr::null_mut;

use cudarc::driver::sys;

use super::{Gpu, call};
use crate::Result;

pub struct Event(sys::CUevent);

impl Gpu {
    pub(crate) fn event(&self) -> Result<Event> {
        let mut event = null_mut();
        call!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
        Ok(Event(event))
    }

    /// Makes the event stand for everything that has been queued so far.
    pub(crate) fn mark(&self, event: &Event) -> Result<()> {
        call!(cuEventRecord(event.0, self.stream))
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
