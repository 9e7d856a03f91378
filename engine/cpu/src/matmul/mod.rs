//! Matmuls of weight matrices with the tokens of a batch.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use pronghorn_gguf::AnyFormat;
use pronghorn_model::Matrix;

use crate::isa::Isa;
use crate::math::dot;
use crate::pool::{Pool, zeroed};
use crate::repack::Repacked;
use crate::rounded::{TILE_TOKENS, Tile};

/// Multiplications that make a task worth handing to another thread.
const TASK_WORK: usize = 1 << 15;
/// The most bytes of weights in a task of several tiles, so that they stay in the L2 cache from one to the next.
const TASK_BYTES: usize = 1 << 17;
/// A task's rows are a multiple of this: whole panels, and whole cache lines of results.
const TASK_ROWS: usize = 16;
/// Fewer inputs than this are rounded sooner than they could be handed out.
const SHARED_ROUNDING: usize = 1 << 15;

/// Matrix `index` of `matrix` times each row of `input`, which is `[tokens][columns]`.
#[derive(Clone, Copy)]
pub struct Matmul<'a> {
    pub matrix: &'a Matrix,
    pub index: usize,
    pub input: &'a [f32],
}

pub struct Multiplier {
    pub pool: Pool,
    pub isa: Isa,
    /// Whether to use the scalar twin of the kernels.
    exact: bool,
    repacked: Arc<Repacked>,
    weight_bytes: AtomicUsize,
}

/// Some rows of a matmul.
struct Task<'a> {
    matmul: Matmul<'a>,
    /// None unless the matrix has been packed.
    panels: Option<&'a [u8]>,
    tiles: &'a [Tile],
    first_row: usize,
}

impl Matmul<'_> {
    fn tokens(&self) -> usize {
        self.input.len() / self.matrix.columns()
    }
}

impl Multiplier {
    pub fn new(threads: usize, isa: Isa, exact: bool) -> std::io::Result<Self> {
        Ok(Self {
            pool: Pool::new(threads)?,
            isa,
            exact: exact || matches!(isa, Isa::Scalar),
            repacked: Repacked::none(isa).into(),
            weight_bytes: 0.into(),
        })
    }

    /// Unless it waits for the experts, they are left to idle threads and to their first use.
    pub fn repack(&mut self, matrices: &[&Matrix], budget: usize, waits_for_experts: bool) {
        if self.exact {
            return;
        }
        let repacked = Arc::new(Repacked::new(self.isa, matrices, budget));
        repacked.pack_now(&self.pool, waits_for_experts);
        self.repacked = repacked.clone();
        self.pool.set_chore(move || repacked.pack_next());
    }

    pub fn is_fast(&self) -> bool {
        !self.exact
    }

    pub fn all_panels(&self) -> impl Iterator<Item = &[u8]> {
        self.repacked.all_panels()
    }

    /// The weight bytes read since the last call.
    pub fn take_weight_bytes(&self) -> usize {
        self.weight_bytes.swap(0, Ordering::Relaxed)
    }

    /// Each matrix times the same input.
    pub fn each<const N: usize>(&self, matrices: [&Matrix; N], input: &[f32]) -> [Vec<f32>; N] {
        self.array(matrices.map(|matrix| Matmul { matrix, index: 0, input }))
    }

    pub fn array<const N: usize>(&self, matmuls: [Matmul; N]) -> [Vec<f32>; N] {
        let mut results = self.all(&matmuls).into_iter();
        std::array::from_fn(|_| results.next().unwrap_or_default())
    }

    pub fn one(&self, matrix: &Matrix, input: &[f32]) -> Vec<f32> {
        let [result] = self.each([matrix], input);
        result
    }

    /// Computes the matmuls together. Each result is `[tokens][rows]`.
    pub fn all(&self, matmuls: &[Matmul]) -> Vec<Vec<f32>> {
        if self.is_fast() {
            self.repacked.pack_needed(matmuls.iter().map(|matmul| (matmul.matrix, matmul.index)), &self.pool);
        }
        let sharing: Vec<_> = matmuls.chunk_by(|a, b| std::ptr::eq(a.input, b.input)).collect();
        let tiles = self.round(&sharing);

        let size = |matmul: &Matmul| matmul.tokens() * matmul.matrix.rows();
        let mut results: Vec<Vec<f32>> = matmuls.iter().map(|matmul| Vec::with_capacity(size(matmul))).collect();
        let work: usize = matmuls.iter().map(|matmul| matmul.input.len() * matmul.matrix.rows()).sum();
        let task_work = TASK_WORK.max(work / (8 * self.pool.threads()));
        let (mut tasks, mut tiles, mut outs) = (Vec::new(), &tiles[..], results.iter_mut());
        // `[tasks][tokens]`, where each task has its own number of tokens.
        let mut shares = Vec::new();
        for matmuls in sharing {
            let tiles = tiles.split_off(..self.tile_count(matmuls)).unwrap_or_default();
            for (&matmul, out) in matmuls.iter().zip(&mut outs) {
                let (rows, step) = (matmul.matrix.rows(), self.task_rows(&matmul, task_work));
                let panels = self.repacked.panels(matmul.matrix, matmul.index);
                let out = &mut out.spare_capacity_mut()[..size(&matmul)];
                let mut tokens: Vec<_> = out.chunks_mut(rows).map(|token| token.chunks_mut(step)).collect();
                for first_row in (0..if tokens.is_empty() { 0 } else { rows }).step_by(step) {
                    shares.extend(tokens.iter_mut().map(|token| token.next().unwrap_or_default()));
                    tasks.push(Task { matmul, panels, tiles, first_row });
                }
                self.weight_bytes.fetch_add(rows * matmul.matrix.row_bytes(), Ordering::Relaxed);
            }
        }
        let mut shares = &mut shares[..];
        let tasks = tasks.into_iter().map(|task| (shares.split_off_mut(..task.matmul.tokens()), task));
        self.pool.map(tasks, |(out, task)| self.run(task, out.unwrap_or_default()));
        for (result, matmul) in results.iter_mut().zip(matmuls) {
            // SAFETY: the tasks had every row of every token between them, and each began by zeroing its share.
            unsafe { result.set_len(size(matmul)) };
        }
        results
    }

    fn takes_panels(&self, matrix: &Matrix) -> bool {
        self.is_fast() && !matrix.any_format().is_float()
    }

    /// Of matmuls that share their input.
    fn tile_count(&self, matmuls: &[Matmul]) -> usize {
        let rounds = matmuls.iter().any(|matmul| self.takes_panels(matmul.matrix));
        if rounds { matmuls[0].tokens().div_ceil(TILE_TOKENS) } else { 0 }
    }

    /// The tiles of each shared input in turn.
    fn round(&self, sharing: &[&[Matmul]]) -> Vec<Tile> {
        let inputs = sharing.iter().flat_map(|&matmuls| {
            let tiles = matmuls[0].input.chunks(TILE_TOKENS * matmuls[0].matrix.columns());
            tiles.take(self.tile_count(matmuls)).map(move |values| (values, matmuls))
        });
        let round = |(values, matmuls): (&[f32], &[Matmul])| {
            let matrices = matmuls.iter().map(|matmul| matmul.matrix).filter(|matrix| self.takes_panels(matrix));
            let wanted = |wide| matrices.clone().any(|matrix| self.isa.takes_wide_runs(matrix.any_format()) == wide);
            self.isa.round_tile(values, matmuls[0].matrix.columns(), wanted(false), wanted(true))
        };
        if sharing.iter().map(|matmuls| matmuls[0].input.len()).sum::<usize>() < SHARED_ROUNDING {
            inputs.map(round).collect()
        } else {
            self.pool.map(inputs, round)
        }
    }

    fn task_rows(&self, matmul: &Matmul, task_work: usize) -> usize {
        let matrix = matmul.matrix;
        let most = if matmul.tokens() > TILE_TOKENS { TASK_BYTES / matrix.row_bytes() } else { matrix.rows() };
        let panel_rows = if self.takes_panels(matrix) { self.isa.layout(matrix.any_format()).rows } else { 1 };
        (task_work / matmul.input.len().max(1)).min(most).max(1).next_multiple_of(TASK_ROWS.max(panel_rows))
    }

    /// `out` has room for each token's results.
    fn run(&self, task: Task, out: &mut [&mut [MaybeUninit<f32>]]) {
        let mut out: Vec<_> = out.iter_mut().map(|share| zeroed(share)).collect();
        let matmul = task.matmul;
        self.multiply_rows(task, &mut out);
        out.into_iter().for_each(|results| matmul.matrix.apply_scale(matmul.index, results));
    }

    fn multiply_rows(&self, Task { matmul, panels, tiles, first_row }: Task, out: &mut [&mut [f32]]) {
        let Matmul { matrix, index, input } = matmul;
        let (format, columns, rows) = (matrix.any_format(), matrix.columns(), out[0].len());
        let stored = &matrix.bytes(index)[first_row * matrix.row_bytes()..][..rows * matrix.row_bytes()];
        if self.exact {
            return exact(format, stored, input, out);
        }
        if format.is_float() {
            let tiles = input.chunks(TILE_TOKENS * columns).zip(out.chunks_mut(TILE_TOKENS));
            return tiles.for_each(|(input, out)| self.isa.multiply_floats(format, stored, input, out));
        }
        let (layout, mut fresh) = (self.isa.layout(format), Vec::new());
        let panels = match panels {
            Some(panels) => &panels[layout.bytes(first_row, columns)..][..layout.bytes(rows, columns)],
            None => {
                fresh.resize(layout.bytes(rows, columns), 0);
                self.isa.pack(format, stored, columns, &mut fresh);
                &fresh
            }
        };
        for (tile, out) in tiles.iter().zip(out.chunks_mut(TILE_TOKENS)) {
            self.isa.multiply_panels(format, panels, tile, out);
        }
    }
}

fn exact(format: AnyFormat, stored: &[u8], input: &[f32], out: &mut [&mut [f32]]) {
    let mut row = vec![0.0; input.len() / out.len()];
    for (index, stored) in stored.chunks(format.bytes(row.len())).enumerate() {
        format.decode(stored, &mut row);
        out.iter_mut().zip(input.chunks(row.len())).for_each(|(out, token)| out[index] = dot(&row, token));
    }
}

#[cfg(test)]
mod tests;
