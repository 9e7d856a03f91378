//! Products of weight matrices with the tokens of a batch.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use pronghorn_gguf::Format;
use pronghorn_model::Matrix;

use crate::math::dot;
use crate::pool::Pool;

/// Multiplications that make a task worth handing to another thread.
const TASK_WORK: usize = 1 << 17;

/// Matrix `index` of `matrix` times each row of `input`, which is `[tokens][columns]`.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub matrix: &'a Matrix,
    pub index: usize,
    pub input: &'a [f32],
}

/// Activations as 8-bit integers with a scale for each 32.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
#[derive(Default)]
pub struct Rounded {
    pub integers: Vec<i8>,
    pub scales: Vec<f32>,
    /// Of each 16 rounded values: what a format's offsets multiply.
    pub sums: Vec<f32>,
}

impl Rounded {
    fn new(values: &[f32]) -> Self {
        let mut rounded = Self { integers: vec![0; values.len()], ..Self::default() };
        for (run, integers) in values.chunks_exact(32).zip(rounded.integers.chunks_exact_mut(32)) {
            let scale = run.iter().fold(0f32, |most, value| most.max(value.abs())) / 127.0;
            let inverse = if scale > f32::MIN_POSITIVE { 1.0 / scale } else { 0.0 };
            for (integer, value) in integers.iter_mut().zip(run) {
                *integer = (value * inverse + 0.5f32.copysign(*value)) as i8;
            }
            rounded.scales.push(scale);
            let sum = |half: &[i8]| scale * half.iter().map(|&integer| i32::from(integer)).sum::<i32>() as f32;
            rounded.sums.extend(integers.chunks(16).map(sum));
        }
        rounded
    }
}

/// Writes `[rows][tokens]` products of whole rows of weights with the input, as given and as rounded.
pub type Kernel = fn(Format, &[u8], usize, &[f32], &Rounded, &mut [f32]);

pub struct Multiplier {
    pub pool: Pool,
    fast: Option<Kernel>,
    weight_bytes: AtomicUsize,
}

impl Multiplier {
    pub fn new(threads: usize, exact: bool) -> std::io::Result<Self> {
        #[cfg(target_arch = "x86_64")]
        let fast = crate::avx2::kernel();
        #[cfg(not(target_arch = "x86_64"))]
        let fast = None;
        if fast.is_none() {
            tracing::warn!("this CPU has no AVX2, so the slow scalar kernels are used");
        }
        Ok(Self { pool: Pool::new(threads)?, fast: fast.filter(|_| !exact), weight_bytes: 0.into() })
    }

    /// The weight bytes read since the last call.
    pub fn take_weight_bytes(&self) -> usize {
        self.weight_bytes.swap(0, Ordering::Relaxed)
    }

    /// Each matrix times the same input.
    pub fn each<const N: usize>(&self, matrices: [&Matrix; N], input: &[f32]) -> [Vec<f32>; N] {
        let mut results = self.all(&matrices.map(|matrix| Product { matrix, index: 0, input })).into_iter();
        std::array::from_fn(|_| results.next().unwrap_or_default())
    }

    pub fn one(&self, matrix: &Matrix, input: &[f32]) -> Vec<f32> {
        let [result] = self.each([matrix], input);
        result
    }

    /// Computes the products together. Each result is `[tokens][rows]`.
    pub fn all(&self, products: &[Product]) -> Vec<Vec<f32>> {
        let runs: Vec<_> = products.chunk_by(|a, b| std::ptr::eq(a.input, b.input)).collect();
        let rounded = self.pool.map(&runs, |run| {
            let wanted = self.fast.is_some() && run.iter().any(|product| !product.matrix.format().is_float());
            if wanted { Rounded::new(run[0].input) } else { Rounded::default() }
        });
        let rounded = runs.iter().zip(&rounded).flat_map(|(run, rounded)| std::iter::repeat_n(rounded, run.len()));

        let mut tasks: Vec<(usize, &Rounded, Range<usize>)> = Vec::new();
        for ((which, product), rounded) in products.iter().enumerate().zip(rounded) {
            let rows = product.matrix.rows();
            let step = (TASK_WORK / product.input.len().max(1)).max(rows / (16 * self.pool.threads())).max(16);
            tasks.extend((0..rows).step_by(step).map(|row| (which, rounded, row..rows.min(row + step))));
            self.weight_bytes.fetch_add(rows * product.matrix.row_bytes(), Ordering::Relaxed);
        }
        let pieces = self.pool.map(&tasks, |(which, rounded, rows)| {
            let Product { matrix, index, input } = products[*which];
            let weights = &matrix.bytes(index)[rows.start * matrix.row_bytes()..rows.end * matrix.row_bytes()];
            let mut piece = vec![0.0; rows.len() * input.len() / matrix.columns()];
            self.fast.unwrap_or(exact)(matrix.format(), weights, matrix.columns(), input, rounded, &mut piece);
            piece
        });

        let sized =
            |product: &Product| vec![0.0; product.input.len() / product.matrix.columns() * product.matrix.rows()];
        let mut results: Vec<_> = products.iter().map(sized).collect();
        for ((which, _, rows), piece) in tasks.into_iter().zip(pieces) {
            let tokens = piece.len() / rows.len();
            for (token, result) in results[which].chunks_mut(products[which].matrix.rows()).enumerate() {
                let column = piece[token..].iter().step_by(tokens);
                result[rows.clone()].iter_mut().zip(column).for_each(|(result, value)| *result = *value);
            }
        }
        results
    }
}

fn exact(format: Format, weights: &[u8], columns: usize, input: &[f32], _: &Rounded, out: &mut [f32]) {
    let mut row = vec![0.0; columns];
    for (stored, out) in weights.chunks(format.bytes(columns)).zip(out.chunks_mut(input.len() / columns)) {
        format.decode(stored, &mut row);
        out.iter_mut().zip(input.chunks(columns)).for_each(|(out, token)| *out = dot(&row, token));
    }
}

#[cfg(test)]
mod tests {
    use pronghorn_gguf::Random;

    use super::*;

    #[test]
    fn the_fast_kernel_matches_its_twin_in_every_format() {
        let Some(fast) = Multiplier::new(1, false).unwrap().fast else { return };
        let mut random = Random::new(3);
        for &format in Format::ALL {
            let (rows, tokens, columns) = (5, 7, if format.is_float() { 77 } else { 3 * format.block_weights() });
            let mut weights = vec![0; rows * format.bytes(columns)];
            format.fill_random(&mut weights, 0.1, &mut random);
            // Whole numbers that reach 127 in each run survive rounding, so the two must agree closely.
            let value = |at: usize| (if at % 32 == 3 { 127.0 } else { random.below(255) as f32 - 127.0 }, at / 32 % 3);
            let input: Vec<f32> = (0..tokens * columns).map(value).map(|(x, run)| x * [0.25, 1.0, 32.0][run]).collect();
            let (mut got, mut expected) = (vec![0.0; rows * tokens], vec![0.0; rows * tokens]);
            fast(format, &weights, columns, &input, &Rounded::new(&input), &mut got);
            exact(format, &weights, columns, &input, &Rounded::default(), &mut expected);
            let size = dot(&expected, &expected).sqrt();
            assert!(got.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-5 * size), "{format}");
        }
    }
}
