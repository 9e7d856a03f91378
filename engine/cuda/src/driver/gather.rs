//! Work for the host in the middle of a graph: copying what the card asks for out of memory that it cannot read.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use super::{Gpu, HostMemory, call};
use crate::Result;

/// Large items are shared among the cores in pieces of this size.
const PIECE_BYTES: usize = 256 << 10;

/// Memory that is not pinned.
pub trait Pageable: Send + Sync {
    fn copy_out(&self, start: usize, to: &mut [u8]);
}

pub struct Gather {
    pub source: Arc<dyn Pageable>,
    pub item_bytes: usize,
    /// The card writes `u64`s here: a count, and then that many indices of items.
    pub requests: Arc<HostMemory>,
    /// The requests that this serves, as far as there are any.
    pub share: Range<usize>,
    /// The items go here, one after another.
    pub bounce: Arc<HostMemory>,
}

impl Gather {
    /// # Safety
    /// Nothing else may use `bounce` meanwhile.
    unsafe fn run(&self) {
        let end = self.share.end.min(self.requests.read::<u64>(0) as usize);
        // SAFETY: the caller promises that.
        let bounce = unsafe { &mut *self.bounce.raw_bytes() };
        // Each core waits for its own pages, so reads from a disk overlap.
        bounce.par_chunks_exact_mut(self.item_bytes).zip(self.share.start..end).for_each(|(to, request)| {
            let start = self.requests.read::<u64>(1 + request) as usize * self.item_bytes;
            let pieces = to.par_chunks_mut(PIECE_BYTES).enumerate();
            pieces.for_each(|(index, to)| self.source.copy_out(start + index * PIECE_BYTES, to));
        });
    }
}

unsafe extern "C" fn run_gather(gather: *mut c_void) {
    // SAFETY: `Gpu::gather` passed a `Gather` that its graph keeps alive. The driver runs this in the stream's order, so
    // the kernels that read the bounce buffer have ended or have not begun.
    unsafe { (*gather.cast::<Gather>()).run() }
}

impl Gpu {
    /// Adds a gather to the graph that is being recorded, which must keep it.
    pub(super) fn gather(&self, gather: &Arc<Gather>) -> Result<()> {
        call!(cuLaunchHostFunc(self.stream, Some(run_gather), Arc::as_ptr(gather).cast_mut().cast()))
    }
}
