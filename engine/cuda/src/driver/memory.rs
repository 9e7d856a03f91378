//! Memory on the card and pinned on the host, and copies between them.

use std::ptr::null_mut;

use cudarc::driver::sys;
use memmap2::{Advice, MmapMut};
use rayon::prelude::*;

use super::{Gpu, call};
use crate::{Error, Result};

const PAGE_BYTES: usize = 4 << 10;
const HUGE_PAGE_BYTES: usize = 2 << 20;

pub struct Buffer {
    pub address: u64,
}

/// Host memory that the card reads and writes at [`Pinned::address`]. The host must leave it alone from when it queues
/// work that uses it until that work has ended.
pub struct Pinned {
    pointer: *mut u8,
    length: usize,
    /// Where the memory is, unless the driver allocated it.
    mapping: Option<MmapMut>,
}

// SAFETY: the memory belongs to this value alone, and the driver may be called from any thread.
unsafe impl Send for Pinned {}

/// Lets another thread pin memory for the card.
pub struct Context(pub(super) sys::CUcontext);

// SAFETY: a context may be current in several threads, and the primary context is never released.
unsafe impl Send for Context {}

impl Context {
    /// For copies only, not for kernels. Most of [`Gpu::pin`]'s time goes to clearing small pages on one core.
    pub fn pin_quickly(&self, length: usize) -> Result<Pinned> {
        let mut mapping = MmapMut::map_anon(length.max(1)).map_err(|cause| Error::HostMemory { length, cause })?;
        mapping.advise(Advice::HugePage).ok();
        mapping
            .par_chunks_mut(HUGE_PAGE_BYTES)
            .for_each(|part| part.chunks_mut(PAGE_BYTES).for_each(|page| page[0] = 0));
        let pointer = mapping.as_mut_ptr();
        call!(cuCtxSetCurrent(self.0))?;
        call!(cuMemHostRegister_v2(pointer.cast(), mapping.len(), 0))?;
        Ok(Pinned { pointer, length, mapping: Some(mapping) })
    }
}

impl Gpu {
    pub(crate) fn context(&self) -> Context {
        Context(self.context)
    }

    /// Zeroed.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let mut buffer = Buffer { address: 0 };
        call!(cuMemAlloc_v2(&mut buffer.address, bytes.max(1)))?;
        self.clear(buffer.address, bytes)?;
        Ok(buffer)
    }

    pub(crate) fn pin(&self, length: usize) -> Result<Pinned> {
        let mut pointer = null_mut();
        call!(cuMemHostAlloc(&mut pointer, length.max(1), sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
        Ok(Pinned { pointer: pointer.cast(), length, mapping: None })
    }

    pub(crate) fn clear(&self, address: u64, bytes: usize) -> Result<()> {
        call!(cuMemsetD8Async(address, 0, bytes, self.stream))
    }

    pub(crate) fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        call!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.stream))
    }

    /// Queues a copy of the first `bytes` of `from`.
    pub(crate) fn send(&self, to: u64, from: &Pinned, bytes: usize) -> Result<()> {
        assert!(bytes <= from.length);
        call!(cuMemcpyHtoDAsync_v2(to, from.pointer.cast(), bytes, self.stream))
    }

    /// Queues a copy into the first `bytes` of `to`.
    pub(crate) fn fetch(&self, to: &mut Pinned, from: u64, bytes: usize) -> Result<()> {
        assert!(bytes <= to.length);
        call!(cuMemcpyDtoHAsync_v2(to.pointer.cast(), from, bytes, self.stream))
    }

    #[cfg(test)]
    pub(crate) fn write(&self, to: u64, from: &[u8]) -> Result<()> {
        call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.stream)).and_then(|()| self.finish())
    }

    pub(crate) fn read<T: bytemuck::Pod>(&self, from: u64, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        call!(cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), from, size_of_val(&values[..]), self.stream))?;
        self.finish().map(|()| values)
    }
}

impl Pinned {
    /// Every supported card shares one address space with the host.
    pub fn address(&self) -> u64 {
        self.pointer as u64
    }

    /// Reads one item of an array that fills the memory, while the card may be writing others.
    pub fn read<T: bytemuck::Pod>(&self, index: usize) -> T {
        assert!((index + 1) * size_of::<T>() <= self.length);
        // SAFETY: the item lies within the allocation, and any bytes are a valid `T`.
        unsafe { self.pointer.cast::<T>().add(index).read_unaligned() }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the allocation is ours and is `length` long. It is fresh pages from the system, so it is initialised.
        unsafe { std::slice::from_raw_parts_mut(self.pointer, self.length) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        call!(cuMemFree_v2(self.address)).ok();
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.mapping.is_none() {
            call!(cuMemFreeHost(self.pointer.cast())).ok();
        } else {
            // A copy may still be queued.
            call!(cuCtxSynchronize()).ok();
            call!(cuMemHostUnregister(self.pointer.cast())).ok();
        }
    }
}
