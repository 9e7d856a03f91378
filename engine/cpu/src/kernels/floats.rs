//! Products with rows of floats, as the file has them.

use bytemuck::{Zeroable, cast_slice, pod_read_unaligned};
use pronghorn_gguf::AnyFormat;

use crate::math::dot;
use crate::simd::Simd;

/// These rows meet up to these tokens at a time, which takes 12 registers of sums.
const ROWS: usize = 4;
const TOKENS: usize = 3;
/// Of any instruction set.
const MOST_LANES: usize = 16;

#[inline(always)]
pub fn multiply<S: Simd>(simd: S, format: AnyFormat, rows: &[u8], input: &[f32], out: &mut [&mut [f32]]) {
    match format {
        AnyFormat::F16 => multiply_as::<S, { AnyFormat::F16 as usize }>(simd, rows, input, out),
        AnyFormat::BF16 => multiply_as::<S, { AnyFormat::BF16 as usize }>(simd, rows, input, out),
        AnyFormat::F8_E4M3 => multiply_as::<S, { AnyFormat::F8_E4M3 as usize }>(simd, rows, input, out),
        _ => multiply_as::<S, { AnyFormat::F32 as usize }>(simd, rows, input, out),
    }
    let columns = input.len() / out.len();
    if !columns.is_multiple_of(S::LANES) {
        add_tails(format, rows, input, columns / S::LANES * S::LANES, out);
    }
}

#[inline(always)]
fn multiply_as<S: Simd, const FORMAT: usize>(simd: S, rows: &[u8], input: &[f32], out: &mut [&mut [f32]]) {
    let (format, columns) = (AnyFormat::ALL[FORMAT], input.len() / out.len());
    let (row_bytes, whole) = (format.bytes(columns), columns / S::LANES * S::LANES);
    for (first, rows) in (0..).step_by(ROWS).zip(rows.chunks(ROWS * row_bytes)) {
        // The last rows and the last tokens are padded with repeats.
        let mut repeated = rows.chunks(row_bytes).cycle();
        let rows: [&[u8]; ROWS] = std::array::from_fn(|_| repeated.next().unwrap_or_default());
        for (tokens, out) in input.chunks(TOKENS * columns).zip(out.chunks_mut(TOKENS)) {
            let token = |index: usize| &tokens[index.min(out.len() - 1) * columns..][..whole];
            let sums = match out.len() {
                1 => [dots::<S, FORMAT, 1>(simd, rows, [token(0)])[0]; TOKENS],
                _ => dots::<S, FORMAT, TOKENS>(simd, rows, std::array::from_fn(token)),
            };
            for (out, sums) in out.iter_mut().zip(sums) {
                out[first..].iter_mut().zip(sums).for_each(|(out, sum)| *out = sum);
            }
        }
    }
}

/// Adds the products of the columns from `first` on, which are too few for a vector.
#[inline(never)]
fn add_tails(format: AnyFormat, rows: &[u8], input: &[f32], first: usize, out: &mut [&mut [f32]]) {
    let columns = input.len() / out.len();
    let tail = &mut [0.0; MOST_LANES][..columns - first];
    for (index, row) in rows.chunks(format.bytes(columns)).enumerate() {
        format.decode(&row[format.bytes(first)..], tail);
        out.iter_mut().zip(input.chunks(columns)).for_each(|(out, token)| out[index] += dot(tail, &token[first..]));
    }
}

/// The tokens are whole vectors long.
#[inline(always)]
fn dots<S: Simd, const FORMAT: usize, const COUNT: usize>(
    simd: S,
    mut rows: [&[u8]; ROWS],
    mut tokens: [&[f32]; COUNT],
) -> [[f32; ROWS]; COUNT] {
    let (vectors, stored_bytes) = (tokens[0].len() / S::LANES, const { AnyFormat::ALL[FORMAT].bytes(S::LANES) });
    let mut sums = [[S::Floats::zeroed(); ROWS]; COUNT];
    // Equal lengths let the compiler merge the checks of bounds.
    rows.iter_mut().for_each(|row| *row = &row[..vectors * stored_bytes]);
    tokens.iter_mut().for_each(|token| *token = &token[..vectors * S::LANES]);
    for at in 0..vectors {
        for (row, stored) in rows.iter().enumerate() {
            let stored = &stored[at * stored_bytes..][..stored_bytes];
            let weights = match const { AnyFormat::ALL[FORMAT] } {
                AnyFormat::F16 => simd.load_f16(stored),
                AnyFormat::BF16 => simd.load_bf16(stored),
                AnyFormat::F8_E4M3 => simd.load_f8(stored),
                _ => pod_read_unaligned(stored),
            };
            for (sums, token) in sums.iter_mut().zip(tokens) {
                sums[row] = simd.add_product(sums[row], weights, simd.load(&token[at * S::LANES..]));
            }
        }
    }
    let mut totals = [[0.0; ROWS]; COUNT];
    for (total, sum) in totals.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
        *total = sum_of_lanes(cast_slice(std::slice::from_ref(sum)));
    }
    totals
}

/// Adds the upper half to the lower until one value is left.
#[inline(always)]
fn sum_of_lanes(lanes: &[f32]) -> f32 {
    let mut sums = [0.0; MOST_LANES];
    sums[..lanes.len()].copy_from_slice(lanes);
    for half in [8, 4, 2, 1] {
        for lane in 0..if half < lanes.len() { half } else { 0 } {
            sums[lane] += sums[lane + half];
        }
    }
    sums[0]
}
