//! The weights that are held as panels, in place of their pages of the file.
//!
//! Dense matrices are packed at the start. An expert is packed when a token first needs it, or sooner by a thread that
//! has nothing else to do.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};

use memmap2::{MmapMut, MmapRaw};
use pronghorn_model::{Matrix, Size, addresses};

use crate::isa::Isa;
use crate::pool::Pool;

/// About how much of the file is packed, and then released from its mapping, at a time.
const PIECE_BYTES: usize = 1 << 18;
/// Matrices start on a cache line, so that few vectors lie across two.
const ALIGNMENT: usize = 64;

/// The stages of a matrix, which it passes once and in this order.
const IN_FILE: u8 = 0;
const CLAIMED: u8 = 1;
const PACKED: u8 = 2;

pub struct Repacked {
    isa: Isa,
    memory: Option<MmapRaw>,
    /// The dense ones first.
    tensors: Vec<Held>,
    /// Places in `tensors`, by where they lie in the file's mapping.
    places: HashMap<usize, usize>,
    /// The first of `tensors` that may have a matrix unclaimed.
    next_tensor: AtomicUsize,
}

/// One dense matrix, or a layer's experts.
struct Held {
    matrix: Matrix,
    /// Where its panels start in the memory, and the bytes of each matrix.
    start: usize,
    bytes: usize,
    stages: Vec<AtomicU8>,
    unpacked: AtomicUsize,
}

/// The sole right to pack one matrix.
struct Claim<'a> {
    held: &'a Held,
    index: usize,
    panels: &'a mut [u8],
}

fn key(matrix: &Matrix) -> usize {
    matrix.bytes(0).as_ptr().addr()
}

/// Of one of its matrices.
fn packed_bytes(isa: Isa, matrix: &Matrix) -> usize {
    isa.layout(matrix.any_format()).bytes(matrix.rows(), matrix.columns())
}

/// Every token uses the dense matrices, so they are taken while there is any room. Experts are taken, those that grow
/// least first, only while the rest of the file would still fit beside them.
fn choose<'a>(isa: Isa, matrices: &[&'a Matrix], budget: usize) -> Vec<&'a Matrix> {
    let size = |matrix: &Matrix| matrix.count() * packed_bytes(isa, matrix);
    let mut wanted: Vec<&Matrix> = matrices.iter().copied().filter(|matrix| !matrix.any_format().is_float()).collect();
    wanted.sort_by_key(|matrix| (matrix.count() > 1, 100 * size(matrix) / matrix.total_bytes()));
    let (mut packed, mut mapped) = (0, matrices.iter().map(|matrix| matrix.total_bytes()).sum::<usize>());
    wanted.retain(|matrix| {
        let after = (packed + size(matrix), mapped - matrix.total_bytes());
        let fits = after.0 + if matrix.count() > 1 { after.1 } else { 0 } <= budget;
        (packed, mapped) = if fits { after } else { (packed, mapped) };
        fits
    });
    wanted
}

impl Repacked {
    /// Holds nothing.
    pub fn none(isa: Isa) -> Self {
        Self { isa, memory: None, tensors: Vec::new(), places: HashMap::new(), next_tensor: 0.into() }
    }

    /// Makes room for the matrices that fit the budget, and packs none of them yet.
    pub fn new(isa: Isa, matrices: &[&Matrix], budget: usize) -> Self {
        let (mut repacked, mut start) = (Self::none(isa), 0);
        for matrix in choose(isa, matrices, budget) {
            let (count, bytes) = (matrix.count(), packed_bytes(isa, matrix));
            let stages = (0..count).map(|_| IN_FILE.into()).collect();
            repacked.places.insert(key(matrix), repacked.tensors.len());
            repacked.tensors.push(Held { matrix: matrix.clone(), start, bytes, stages, unpacked: count.into() });
            start += (count * bytes).next_multiple_of(ALIGNMENT);
        }
        match MmapMut::map_anon(start.max(1)) {
            Ok(memory) => {
                memory.advise(memmap2::Advice::HugePage).ok();
                repacked.memory = Some(memory.into());
            }
            Err(_) => repacked = Self::none(isa),
        }
        let left = matrices.iter().filter(|matrix| !matrix.any_format().is_float() && repacked.held(matrix).is_none());
        if let left @ 1.. = left.map(|matrix| matrix.total_bytes()).sum() {
            tracing::warn!(
                "{} of weights do not fit in memory, so they run from the file, which is slower",
                Size(left)
            );
        }
        repacked
    }

    /// None unless the matrix is held and has been packed.
    pub fn panels(&self, matrix: &Matrix, index: usize) -> Option<&[u8]> {
        let held = self.held(matrix).filter(|held| held.stages[index].load(Ordering::Acquire) == PACKED)?;
        // SAFETY: the bytes are within the memory, and nothing writes to them once they are packed.
        Some(unsafe { std::slice::from_raw_parts(self.address(held, index)?, held.bytes) })
    }

    /// Those of every matrix that has been packed.
    pub fn all_panels(&self) -> impl Iterator<Item = &[u8]> {
        let matrices = self.tensors.iter().map(|held| &held.matrix);
        matrices.flat_map(|matrix| (0..matrix.count()).filter_map(|index| self.panels(matrix, index)))
    }

    /// Packs every dense matrix, and perhaps all the experts too.
    pub fn pack_now(&self, pool: &Pool, experts_too: bool) {
        for held in self.tensors.iter().filter(|held| experts_too || held.matrix.count() == 1) {
            self.pack((0..held.matrix.count()).filter_map(|index| self.claim(held, index)).collect(), pool);
        }
    }

    /// Packs those of the matrices that are held, unless another thread has begun to.
    pub fn pack_needed<'a>(&self, needed: impl Iterator<Item = (&'a Matrix, usize)>, pool: &Pool) {
        self.pack(needed.filter_map(|(matrix, index)| self.claim(self.held(matrix)?, index)).collect(), pool);
    }

    /// Packs one more matrix on this thread. Returns false if none was left.
    pub fn pack_next(&self) -> bool {
        loop {
            let place = self.next_tensor.load(Ordering::Relaxed);
            let Some(held) = self.tensors.get(place) else { return false };
            if let Some(mut claim) = (0..held.matrix.count()).find_map(|index| self.claim(held, index)) {
                claim.pieces(self.isa).for_each(|pack| pack());
                claim.finish();
                return true;
            }
            self.next_tensor.fetch_max(place + 1, Ordering::Relaxed);
        }
    }

    fn pack(&self, mut claims: Vec<Claim>, pool: &Pool) {
        pool.map(claims.iter_mut().flat_map(|claim| claim.pieces(self.isa)), |pack| pack());
        claims.into_iter().for_each(Claim::finish);
    }

    fn held(&self, matrix: &Matrix) -> Option<&Held> {
        Some(&self.tensors[*self.places.get(&key(matrix))?])
    }

    fn address(&self, held: &Held, index: usize) -> Option<*mut u8> {
        Some(self.memory.as_ref()?.as_mut_ptr().wrapping_add(held.start + index * held.bytes))
    }

    fn claim<'a>(&'a self, held: &'a Held, index: usize) -> Option<Claim<'a>> {
        let (stage, order) = (&held.stages[index], Ordering::Relaxed);
        stage.fetch_update(order, order, |stage| (stage == IN_FILE).then_some(CLAIMED)).ok()?;
        // SAFETY: the bytes are within the memory and are this matrix's alone. It is claimed only once, and nothing
        // reads it until the claim is finished.
        let panels = unsafe { std::slice::from_raw_parts_mut(self.address(held, index)?, held.bytes) };
        Some(Claim { held, index, panels })
    }
}

impl Claim<'_> {
    /// The tasks that pack the matrix.
    fn pieces(&mut self, isa: Isa) -> impl Iterator<Item = impl FnOnce() + Send> {
        let matrix = &self.held.matrix;
        let layout = isa.layout(matrix.any_format());
        let rows = PIECE_BYTES.div_ceil(matrix.row_bytes()).next_multiple_of(layout.rows);
        let panels = self.panels.chunks_mut(layout.bytes(rows, matrix.columns()));
        matrix.bytes(self.index).chunks(rows * matrix.row_bytes()).zip(panels).map(move |(stored, panels)| {
            move || {
                isa.pack(matrix.any_format(), stored, matrix.columns(), panels);
                matrix.release(addresses(stored));
            }
        })
    }

    fn finish(self) {
        let Held { matrix, stages, unpacked, .. } = self.held;
        stages[self.index].store(PACKED, Ordering::Release);
        if unpacked.fetch_sub(1, Ordering::Relaxed) == 1 {
            // A fault also maps its neighbours, which may have been released already.
            (0..matrix.count()).for_each(|index| matrix.release(addresses(matrix.bytes(index))));
        }
    }
}
