//! Capturing a stream as a graph, and keeping the calls that would spoil a capture away from it.
//!
//! All of a process's backends and encoders share one context. Waiting for that context invalidates every capture in it,
//! whichever thread does so. Freeing memory and unloading a module wait for it too, and at least the capturing thread
//! may not do them. The other calls that we make concern only their own thread's streams, or are allowed beside another
//! thread's capture in the thread-local mode.

use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{self, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL};
use memmap2::MmapMut;

use super::{Context, call};
use crate::Result;

/// Something that the driver takes back only after waiting for the whole context.
pub enum Resource {
    CardMemory(u64),
    HostMemory(*mut u8),
    RegisteredMemory(Context, MmapMut),
    Module(sys::CUmodule),
}

// SAFETY: nothing else refers to a resource, and the driver may be called from any thread.
unsafe impl Send for Resource {}

impl Resource {
    /// If a capture is under way, the last one to end does this instead. Nothing ever waits for a capture, so any thread
    /// may call this at any time, even from within a capture of its own.
    pub fn release(self) {
        let mut captures = captures();
        if captures.under_way == 0 {
            self.release_now();
        } else {
            captures.postponed.push(self);
        }
    }

    fn release_now(self) {
        match self {
            Self::CardMemory(address) => call!(cuMemFree_v2(address)).ok(),
            Self::HostMemory(pointer) => call!(cuMemFreeHost(pointer.cast())).ok(),
            Self::RegisteredMemory(context, mut mapping) => {
                call!(cuCtxSetCurrent(context.0)).ok();
                // A copy may still be queued.
                call!(cuCtxSynchronize()).ok();
                call!(cuMemHostUnregister(mapping.as_mut_ptr().cast())).ok()
            }
            Self::Module(module) => call!(cuModuleUnload(module)).ok(),
        };
    }
}

struct Captures {
    under_way: usize,
    postponed: Vec<Resource>,
}

/// Resources are released under this lock, so that no capture begins meanwhile. Its holder calls only the driver.
fn captures() -> MutexGuard<'static, Captures> {
    static CAPTURES: Mutex<Captures> = Mutex::new(Captures { under_way: 0, postponed: Vec::new() });
    CAPTURES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Dropping it ends the capture and discards the graph.
pub struct Capture(sys::CUstream);

impl Capture {
    pub fn begin(stream: sys::CUstream) -> Result<Self> {
        let mut captures = captures();
        call!(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
        captures.under_way += 1;
        Ok(Self(stream))
    }

    /// The caller must destroy the graph.
    pub fn into_graph(self) -> Result<sys::CUgraph> {
        ManuallyDrop::new(self).end()
    }

    fn end(&self) -> Result<sys::CUgraph> {
        let mut graph = null_mut();
        let ended = call!(cuStreamEndCapture(self.0, &mut graph));
        let mut captures = captures();
        captures.under_way -= 1;
        if captures.under_way == 0 {
            captures.postponed.drain(..).for_each(Resource::release_now);
        }
        ended.map(|()| graph)
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.end().and_then(|graph| call!(cuGraphDestroy(graph))).ok();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::{Duration, Instant};

    use super::super::{Gather, Gpu, HostMemory};
    use super::*;
    use crate::Error;

    const BYTES: usize = 4096;
    const FILL: u8 = 7;
    /// Other tests' captures may postpone a release further.
    const PATIENCE: Duration = Duration::from_secs(30);

    fn registered(gpu: &Gpu) -> HostMemory {
        let mut memory = HostMemory::pageable(BYTES).unwrap();
        gpu.context().pin(&mut memory).unwrap();
        memory
    }

    /// Does `meanwhile` in the middle of recording a graph, and checks that the graph works.
    fn record_around(gpu: &Gpu, meanwhile: impl FnOnce()) {
        let mut source = HostMemory::pageable(BYTES).unwrap();
        source.bytes().fill(FILL);
        let mut requests = HostMemory::pageable(2 * size_of::<u64>()).unwrap();
        requests.bytes().copy_from_slice(bytemuck::bytes_of(&[1u64, 0]));
        let bounce = Arc::new(HostMemory::pageable(BYTES).unwrap());
        let gather = Gather {
            source: Arc::new(source),
            item_bytes: BYTES,
            requests: Arc::new(requests),
            share: 0..1,
            bounce: bounce.clone(),
        };
        let graph = gpu.record(|recording| {
            meanwhile();
            recording.gather(gather)
        });
        let graph = graph.unwrap();
        gpu.replay(&graph).unwrap();
        gpu.finish().unwrap();
        assert_eq!(bounce.read::<u8>(BYTES - 1), FILL);
    }

    fn await_postponed_releases() {
        let start = Instant::now();
        while !captures().postponed.is_empty() {
            assert!(start.elapsed() < PATIENCE, "a resource was never released");
            std::thread::yield_now();
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn portable_graphs_survive_another_thread_dropping_registered_memory() {
        let gpu = Gpu::open().unwrap();
        let memory = registered(&gpu);
        let drop_it = move || {
            // This makes the context current, as it is on another backend's thread.
            let _gpu = Gpu::open().unwrap();
            drop(memory);
        };
        record_around(&gpu, || std::thread::spawn(drop_it).join().unwrap());
        await_postponed_releases();
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn portable_graphs_survive_their_own_thread_dropping_memory() {
        let gpu = Gpu::open().unwrap();
        let memory = (registered(&gpu), gpu.pin(BYTES).unwrap(), gpu.allocate(BYTES).unwrap());
        record_around(&gpu, || drop(memory));
        await_postponed_releases();
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn portable_graphs_can_be_recorded_after_one_has_failed() {
        let gpu = Gpu::open().unwrap();
        let memory = registered(&gpu);
        let failed = gpu.record(|_| {
            drop(memory);
            Err(Error::Unsupported("this graph".into()))
        });
        assert!(matches!(failed, Err(Error::Unsupported(_))));
        await_postponed_releases();
        record_around(&gpu, || ());
    }
}
