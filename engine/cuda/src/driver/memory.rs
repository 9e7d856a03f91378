//! Memory on the card and on the host, and copies between them.

use std::ptr::null_mut;

use cudarc::driver::sys;
use memmap2::{Advice, MmapMut};
use rayon::prelude::*;

use super::capture::Resource;
use super::{Gpu, Pageable, Stream, call};
use crate::{Error, Result};

const PAGE_BYTES: usize = 4 << 10;
const HUGE_PAGE_BYTES: usize = 2 << 20;

pub struct Buffer {
    pub address: u64,
}

/// Host memory for copies to and from the card. If it is pinned, kernels can use it at [`HostMemory::address`], and the
/// host must leave it alone from when it queues work that uses it until that work has ended.
pub struct HostMemory {
    pointer: *mut u8,
    length: usize,
    /// Where the memory is, unless the driver allocated it.
    mapping: Option<MmapMut>,
    /// Set once it is pinned.
    address: Option<u64>,
    /// Set once the mapping is registered.
    context: Option<Context>,
}

// SAFETY: the memory belongs to this value alone, and the driver may be called from any thread.
unsafe impl Send for HostMemory {}
// SAFETY: a shared reference allows only reads, but for `raw_bytes`, whose user must be alone.
unsafe impl Sync for HostMemory {}

/// Lets any thread pin memory for the card.
#[derive(Clone, Copy)]
pub struct Context(pub(super) sys::CUcontext);

// SAFETY: a context may be current in several threads, and the primary context is never released.
unsafe impl Send for Context {}

impl Context {
    /// The memory stays usable for copies if this fails, which it does where the system caps pinned memory.
    /// For large sizes this is faster than [`Gpu::pin`], most of whose time goes to clearing small pages on one core.
    pub fn pin(&self, memory: &mut HostMemory) -> Result<()> {
        let touch = |part: &mut [u8]| part.chunks_mut(PAGE_BYTES).for_each(|page| page[0] = 0);
        memory.bytes().par_chunks_mut(HUGE_PAGE_BYTES).for_each(touch);
        call!(cuCtxSetCurrent(self.0))?;
        call!(cuMemHostRegister_v2(memory.pointer.cast(), memory.length.max(1), sys::CU_MEMHOSTREGISTER_DEVICEMAP))?;
        memory.context = Some(*self);
        // Under WSL2 the card has an address of its own for registered memory.
        let address = memory.address.insert(0);
        call!(cuMemHostGetDevicePointer_v2(address, memory.pointer.cast(), 0))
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

    pub(crate) fn pin(&self, length: usize) -> Result<HostMemory> {
        let mut pointer = null_mut();
        call!(cuMemHostAlloc(&mut pointer, length.max(1), sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
        Ok(HostMemory { pointer: pointer.cast(), length, mapping: None, address: Some(pointer as u64), context: None })
    }

    pub(crate) fn clear(&self, address: u64, bytes: usize) -> Result<()> {
        call!(cuMemsetD8Async(address, 0, bytes, self.stream))
    }

    pub(crate) fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        call!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.stream))
    }

    /// Queues a copy of the first `bytes` of `from`.
    pub(crate) fn send(&self, to: u64, from: &HostMemory, bytes: usize) -> Result<()> {
        assert!(bytes <= from.length);
        call!(cuMemcpyHtoDAsync_v2(to, from.pointer.cast(), bytes, self.stream))
    }

    /// Queues a copy into `to`, at `offset`.
    pub(crate) fn fetch(&self, to: &mut HostMemory, offset: usize, from: u64, bytes: usize) -> Result<()> {
        self.fetch_on(Stream::Main, to, offset, from, bytes)
    }

    pub(crate) fn fetch_on(
        &self,
        stream: Stream,
        to: &mut HostMemory,
        offset: usize,
        from: u64,
        bytes: usize,
    ) -> Result<()> {
        assert!(offset + bytes <= to.length);
        call!(cuMemcpyDtoHAsync_v2(to.pointer.wrapping_add(offset).cast(), from, bytes, self.handle(stream)))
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

impl HostMemory {
    /// Zeroed, and not pinned.
    pub fn pageable(length: usize) -> Result<Self> {
        let mut mapping = MmapMut::map_anon(length.max(1)).map_err(|cause| Error::HostMemory { length, cause })?;
        mapping.advise(Advice::HugePage).ok();
        Ok(Self { pointer: mapping.as_mut_ptr(), length, mapping: Some(mapping), address: None, context: None })
    }

    /// For kernels. It is null if the memory is not pinned.
    pub fn address(&self) -> u64 {
        self.address.unwrap_or(0)
    }

    pub(super) fn raw_bytes(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.pointer, self.length)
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

impl Pageable for HostMemory {
    /// Only for memory that the card no longer writes.
    fn copy_out(&self, start: usize, to: &mut [u8]) {
        // SAFETY: as for `bytes`.
        let contents = unsafe { &*self.raw_bytes() };
        to.copy_from_slice(&contents[start..][..to.len()]);
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        Resource::CardMemory(self.address).release();
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        match (self.mapping.take(), self.context) {
            (None, _) => Resource::HostMemory(self.pointer).release(),
            (Some(mapping), Some(context)) => Resource::RegisteredMemory(context, mapping).release(),
            (Some(_), None) => {}
        }
    }
}
