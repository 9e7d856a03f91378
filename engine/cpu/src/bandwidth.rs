//! How fast the threads can read memory when they do nothing else, which is the limit of decoding.

use std::hint::black_box;
use std::time::Instant;

use bytemuck::{Zeroable, pod_read_unaligned};

use crate::isa::{Isa, with_simd};
use crate::kernels::{CACHE_LINE, PREFETCH_BYTES};
use crate::pool::Pool;
use crate::simd::Simd;

/// Far more than any processor's cache, and little enough to read in a moment.
const MAX_BYTES: usize = 4 << 30;
const TASK_BYTES: usize = 1 << 20;

/// In bytes a second. None if there is nothing to read.
pub fn measure<'a>(pool: &Pool, isa: Isa, regions: impl Iterator<Item = &'a [u8]>) -> Option<f64> {
    let tasks: Vec<_> = regions.flat_map(|region| region.chunks(TASK_BYTES)).take(MAX_BYTES / TASK_BYTES).collect();
    let bytes: usize = tasks.iter().map(|task| task.len()).sum();
    let start = Instant::now();
    pool.map(tasks, |task| with_simd!(isa, |simd| read(simd, task), scalar => unreachable!("it has no panels")));
    (bytes > 0).then(|| bytes as f64 / start.elapsed().as_secs_f64())
}

/// With the widest loads, and prefetching as the matmuls do.
#[inline(always)]
fn read<S: Simd>(simd: S, bytes: &[u8]) {
    let mut all = S::Ints::zeroed();
    for line in bytes.chunks_exact(CACHE_LINE) {
        for ahead in PREFETCH_BYTES {
            simd.prefetch(line.as_ptr().wrapping_add(ahead));
        }
        for vector in line.chunks_exact(size_of::<S::Ints>()) {
            all = simd.xor(all, pod_read_unaligned(vector));
        }
    }
    black_box(all);
}
