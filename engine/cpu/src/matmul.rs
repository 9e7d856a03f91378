//! Matmuls of weight matrices with the tokens of a batch.

use std::sync::atomic::{AtomicUsize, Ordering};

use pronghorn_gguf::Format;
use pronghorn_model::Matrix;

use crate::avx2::Avx2;
use crate::math::dot;
use crate::panel::{self, Layout, ROWS};
use crate::pool::Pool;
use crate::repack::Repacked;
use crate::rounded::{TILE_TOKENS, Tile, round_tile};

/// Multiplications that make a task worth handing to another thread.
const TASK_WORK: usize = 1 << 16;
/// The most bytes of weights in a task of several tiles, so that they stay in the L2 cache from one to the next.
const TASK_BYTES: usize = 1 << 17;

/// Matrix `index` of `matrix` times each row of `input`, which is `[tokens][columns]`.
#[derive(Clone, Copy)]
pub struct Matmul<'a> {
    pub matrix: &'a Matrix,
    pub index: usize,
    pub input: &'a [f32],
}

pub struct Multiplier {
    pub pool: Pool,
    fast: Option<Avx2>,
    repacked: Repacked,
    weight_bytes: AtomicUsize,
}

/// Some rows of a matmul. `out` has each token's results for them.
struct Task<'a> {
    matmul: Matmul<'a>,
    tiles: &'a [Tile],
    first_row: usize,
    out: Vec<&'a mut [f32]>,
}

impl Matmul<'_> {
    fn tokens(&self) -> usize {
        self.input.len() / self.matrix.columns()
    }
}

impl Multiplier {
    pub fn new(threads: usize, exact: bool) -> std::io::Result<Self> {
        let fast = Avx2::detect();
        if fast.is_none() {
            tracing::warn!("this CPU has no AVX2, so the slow scalar kernels are used");
        }
        Ok(Self {
            pool: Pool::new(threads)?,
            fast: fast.filter(|_| !exact),
            repacked: Repacked::default(),
            weight_bytes: 0.into(),
        })
    }

    pub fn repack(&mut self, matrices: &[&Matrix], budget: usize) {
        if self.fast.is_some() {
            self.repacked = Repacked::new(matrices, budget, &self.pool);
        }
    }

    pub fn is_fast(&self) -> bool {
        self.fast.is_some()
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
        let sharing: Vec<_> = matmuls.chunk_by(|a, b| std::ptr::eq(a.input, b.input)).collect();
        let tile_count = |matmuls: &[Matmul]| {
            let rounds = self.fast.is_some() && matmuls.iter().any(|matmul| !matmul.matrix.format().is_float());
            if rounds { matmuls[0].tokens().div_ceil(TILE_TOKENS) } else { 0 }
        };
        let inputs = sharing.iter().flat_map(|&matmuls| {
            let tiles = matmuls[0].input.chunks(TILE_TOKENS * matmuls[0].matrix.columns());
            tiles.take(tile_count(matmuls)).map(move |values| (values, matmuls))
        });
        let tiles = self.pool.map(inputs, |(values, matmuls)| {
            let formats = matmuls.iter().map(|matmul| matmul.matrix.format()).filter(|format| !format.is_float());
            let wanted = |wide| formats.clone().any(|format| Layout::of(format).wide == wide);
            round_tile(values, matmuls[0].matrix.columns(), wanted(false), wanted(true))
        });

        let mut results: Vec<_> =
            matmuls.iter().map(|matmul| vec![0.0; matmul.tokens() * matmul.matrix.rows()]).collect();
        let work: usize = matmuls.iter().map(|matmul| matmul.input.len() * matmul.matrix.rows()).sum();
        let task_work = TASK_WORK.max(work / (8 * self.pool.threads()));
        let (mut tasks, mut tiles, mut outs) = (Vec::new(), &tiles[..], results.iter_mut());
        for matmuls in sharing {
            let tiles = tiles.split_off(..tile_count(matmuls)).unwrap_or_default();
            for (&matmul, out) in matmuls.iter().zip(&mut outs) {
                let (rows, row_bytes) = (matmul.matrix.rows(), matmul.matrix.row_bytes());
                let most = if matmul.tokens() > TILE_TOKENS { TASK_BYTES / row_bytes } else { rows };
                let step = (task_work / matmul.input.len().max(1)).min(most).max(1).next_multiple_of(2 * ROWS);
                let mut tokens: Vec<_> = out.chunks_mut(rows).map(|token| token.chunks_mut(step)).collect();
                for first_row in (0..if tokens.is_empty() { 0 } else { rows }).step_by(step) {
                    tasks.push(Task {
                        matmul,
                        tiles,
                        first_row,
                        out: tokens.iter_mut().filter_map(Iterator::next).collect(),
                    });
                }
                self.weight_bytes.fetch_add(rows * row_bytes, Ordering::Relaxed);
            }
        }
        self.pool.map(tasks, |task| self.run(task));
        results
    }

    fn run(&self, Task { matmul: Matmul { matrix, index, input }, tiles, first_row, mut out }: Task) {
        let (format, columns, rows) = (matrix.format(), matrix.columns(), out[0].len());
        let stored = &matrix.bytes(index)[first_row * matrix.row_bytes()..][..rows * matrix.row_bytes()];
        let Some(fast) = self.fast else { return exact(format, stored, input, &mut out) };
        if format.is_float() {
            let tiles = input.chunks(TILE_TOKENS * columns).zip(out.chunks_mut(TILE_TOKENS));
            return tiles.for_each(|(input, out)| fast.multiply_floats(format, stored, input, out));
        }
        let (layout, mut fresh) = (Layout::of(format), Vec::new());
        let panels = match self.repacked.panels(matrix, index) {
            Some(panels) => &panels[layout.bytes(first_row, columns)..][..layout.bytes(rows, columns)],
            None => {
                fresh.resize(layout.bytes(rows, columns), 0);
                panel::pack(format, stored, columns, &mut fresh);
                &fresh
            }
        };
        tiles
            .iter()
            .zip(out.chunks_mut(TILE_TOKENS))
            .for_each(|(tile, out)| fast.multiply_panels(format, panels, tile, out));
    }
}

fn exact(format: Format, stored: &[u8], input: &[f32], out: &mut [&mut [f32]]) {
    let mut row = vec![0.0; input.len() / out.len()];
    for (index, stored) in stored.chunks(format.bytes(row.len())).enumerate() {
        format.decode(stored, &mut row);
        out.iter_mut().zip(input.chunks(row.len())).for_each(|(out, token)| out[index] = dot(&row, token));
    }
}

#[cfg(test)]
mod tests {
    use pronghorn_gguf::{Gguf, Metadata, Random, TensorEntry};

    use super::*;

    fn random_matrix(format: Format, rows: usize, columns: usize) -> Matrix {
        let file = tempfile::NamedTempFile::new().unwrap();
        let entry = TensorEntry { name: "weights".into(), dims: vec![columns, rows], format };
        let fill = |_, _, bytes: &mut [u8]| format.fill_random(bytes, 0.1, &mut Random::new(1));
        pronghorn_gguf::write(file.path(), &Metadata::default(), &[entry], fill).unwrap();
        Matrix::new(Gguf::open(file.path()).unwrap().tensors()[0].clone())
    }

    #[test]
    fn the_fast_kernels_match_their_twin_in_every_format_packed_or_not_alone_or_in_a_batch() {
        let mut random = Random::new(3);
        for &format in Format::ALL {
            let (rows, tokens, columns) =
                (21, TILE_TOKENS + 3, if format.is_float() { 77 } else { 3 * format.block_weights() });
            let matrix = random_matrix(format, rows, columns);
            // Whole numbers that reach 127 in each run survive rounding, so the two must agree closely. The first
            // token has every sum at its largest.
            let value = |at: usize| {
                (if at % 32 == 3 || at < columns { 127.0 } else { random.below(255) as f32 - 127.0 }, at / 32 % 3)
            };
            let input: Vec<f32> = (0..tokens * columns).map(value).map(|(x, run)| x * [0.25, 1.0, 32.0][run]).collect();
            let expected = Multiplier::new(1, true).unwrap().one(&matrix, &input);
            let mut fast = Multiplier::new(2, false).unwrap();
            let got = fast.one(&matrix, &input);
            let size = dot(&expected, &expected).sqrt();
            assert!(got.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-5 * size), "{format}");

            fast.repack(&[&matrix], usize::MAX);
            assert_eq!(fast.repacked.panels(&matrix, 0).is_some(), fast.fast.is_some() && !format.is_float());
            let alone: Vec<f32> = input.chunks(columns).flat_map(|token| fast.one(&matrix, token)).collect();
            assert!(alone == got, "{format}");
            fast.repack(&[&matrix], matrix.total_bytes() / 2);
            assert!(fast.repacked.panels(&matrix, 0).is_none());
        }
    }
}
