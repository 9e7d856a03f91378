//! The weights that are held as panels, in place of their pages of the file.

use std::collections::HashMap;

use memmap2::MmapMut;
use pronghorn_model::{Matrix, Size, addresses};

use crate::panel::{self, Layout, ROWS};
use crate::pool::Pool;

/// Rows that are packed, and then released from the file's mapping, at a time.
const PIECE_ROWS: usize = 128 * ROWS;

#[derive(Default)]
pub struct Repacked {
    memory: Option<MmapMut>,
    /// By where a matrix lies in the file's mapping.
    starts: HashMap<usize, usize>,
}

fn key(matrix: &Matrix) -> usize {
    matrix.bytes(0).as_ptr().addr()
}

/// Of one of its matrices.
fn packed_bytes(matrix: &Matrix) -> usize {
    Layout::of(matrix.format()).bytes(matrix.rows(), matrix.columns())
}

/// Every token uses the dense matrices, so they are taken while there is any room. Experts are taken, those that grow
/// least first, only while the rest of the file would still fit beside them.
fn choose<'a>(matrices: &[&'a Matrix], budget: usize) -> Vec<&'a Matrix> {
    let mut wanted: Vec<&Matrix> = matrices.iter().copied().filter(|matrix| !matrix.format().is_float()).collect();
    wanted
        .sort_by_key(|matrix| (matrix.count() > 1, 100 * matrix.count() * packed_bytes(matrix) / matrix.total_bytes()));
    let (mut packed, mut mapped) = (0, matrices.iter().map(|matrix| matrix.total_bytes()).sum::<usize>());
    wanted.retain(|matrix| {
        let after = (packed + matrix.count() * packed_bytes(matrix), mapped - matrix.total_bytes());
        let fits = after.0 + if matrix.count() > 1 { after.1 } else { 0 } <= budget;
        (packed, mapped) = if fits { after } else { (packed, mapped) };
        fits
    });
    wanted
}

impl Repacked {
    pub fn new(matrices: &[&Matrix], budget: usize, pool: &Pool) -> Self {
        let mut chosen = choose(matrices, budget);
        let size = |matrix: &&Matrix| matrix.count() * packed_bytes(matrix);
        let memory = MmapMut::map_anon(chosen.iter().map(size).sum::<usize>().max(1));
        let mut repacked = Self { memory: memory.inspect_err(|_| chosen.clear()).ok(), starts: HashMap::new() };
        let quantised = |matrices: &[&Matrix]| -> usize {
            matrices.iter().filter(|matrix| !matrix.format().is_float()).map(|matrix| matrix.total_bytes()).sum()
        };
        if let left @ 1.. = quantised(matrices) - quantised(&chosen) {
            tracing::warn!(
                "{} of weights do not fit in memory, so they run from the file, which is slower",
                Size(left)
            );
        }
        let Some(memory) = &mut repacked.memory else { return repacked };
        memory.advise(memmap2::Advice::HugePage).ok();

        let (mut rest, mut start) = (&mut memory[..], 0);
        for matrix in chosen {
            repacked.starts.insert(key(matrix), start);
            start += size(&matrix);
            let (format, columns) = (matrix.format(), matrix.columns());
            let all = rest.split_off_mut(..size(&matrix)).unwrap_or_default().chunks_mut(packed_bytes(matrix));
            let pieces = all.enumerate().flat_map(|(index, panels)| {
                let panels = panels.chunks_mut(Layout::of(format).bytes(PIECE_ROWS, columns));
                matrix.bytes(index).chunks(PIECE_ROWS * matrix.row_bytes()).zip(panels)
            });
            pool.map(pieces, |(stored, panels)| {
                panel::pack(format, stored, columns, panels);
                matrix.release(addresses(stored));
            });
            // A fault also maps its neighbours, which may have been released already.
            (0..matrix.count()).for_each(|index| matrix.release(addresses(matrix.bytes(index))));
        }
        repacked
    }

    pub fn panels(&self, matrix: &Matrix, index: usize) -> Option<&[u8]> {
        let start = self.starts.get(&key(matrix))? + index * packed_bytes(matrix);
        Some(&self.memory.as_ref()?[start..][..packed_bytes(matrix)])
    }
}
