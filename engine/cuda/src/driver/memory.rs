//! Memory on the card and pinned on the host, and copies between them.

use std::ptr::null_mut;

use cudarc::driver::sys;

use super::{Gpu, call};
use crate::Result;

pub struct Buffer {
    pub address: u64,
}

/// Host memory that the card reads and writes at [`Pinned::address`]. The host must leave it alone from when it queues
/// work that uses it until [`Gpu::finish`].
pub struct Pinned {
    pointer: *mut u8,
    length: usize,
}

impl Gpu {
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
        Ok(Pinned { pointer: pointer.cast(), length })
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
        call!(cuMemFreeHost(self.pointer.cast())).ok();
    }
}
