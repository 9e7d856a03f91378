//! The arithmetic of a quantised cache: the Hadamard rotation, and runs of 32 values as integers under a scale.
//!
//! A run of `q8_0` is 32 signed bytes. A run of `q4_0` is 16 bytes, whose low nibbles are its first 16 integers plus 8.

use half::f16;
use pronghorn_model::CACHE_RUN;

use crate::isa::vectorised;
use crate::kernels::tiles::{Row, SIDE};
use crate::math::ROUNDER;

/// The largest value whose scale, times the largest integer of either type, is still an f16. The GPU needs that.
pub const MOST: f32 = 65024.0;
const HALF_RUN: usize = CACHE_RUN / 2;
/// A nibble is its integer plus this.
const CENTRE: u8 = 8;

/// Multiplies each `size` values, a power of two, by Sylvester's matrix over the square root of its size.
pub fn hadamard(values: &mut [f32], size: usize) {
    if size == 1 {
        return;
    }
    // The two shortest strides are taken together, and the others are whole vectors.
    let factor = 1.0 / (size as f32).sqrt();
    for quad in values.as_chunks_mut::<4>().0 {
        let [a, b, c, d] = quad.map(|value| factor * value);
        *quad = [(a + b) + (c + d), (a - b) + (c - d), (a + b) - (c + d), (a - b) - (c - d)];
    }
    for stride in (2..size.ilog2()).map(|power| 1 << power) {
        for pair in values.chunks_exact_mut(2 * stride) {
            let (first, second) = pair.split_at_mut(stride);
            first.iter_mut().zip(second).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
}

/// Returns the scale. The length of `codes` tells the type.
pub fn run(values: &[f32; CACHE_RUN], codes: &mut [u8]) -> f32 {
    // A rotated run is all NaN or has none, and this keeps it.
    let larger = |most: f32, &value: &f32| if value.abs() <= most.abs() { most } else { value };
    let extreme = values.iter().fold(0.0, larger);
    let scale = if codes.len() == CACHE_RUN { extreme.abs() / 127.0 } else { extreme / -f32::from(CENTRE) };
    let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
    let integers = values.map(|value| (value * inverse + ROUNDER).to_bits() as u8);
    if codes.len() == CACHE_RUN {
        codes.copy_from_slice(&integers);
    } else {
        let nibbles = integers.map(|integer| integer.wrapping_add(CENTRE).min(15));
        (0..HALF_RUN).for_each(|at| codes[at] = nibbles[at] | nibbles[at + HALF_RUN] << 4);
    }
    scale
}

#[inline(always)]
fn from_byte(code: u8) -> f32 {
    f32::from(code as i8)
}

/// The low one and the high one.
#[inline(always)]
fn from_nibbles(code: u8) -> [f32; 2] {
    let (code, centre) = (i32::from(code), i32::from(CENTRE));
    [((code & 15) - centre) as f32, ((code >> 4) - centre) as f32]
}

vectorised! {
    /// One row of `q8_0`, with a scale for each run.
    pub fn dequantise_bytes(scales: &[f16], codes: &[u8], out: &mut [f32]) {
        let runs = codes.as_chunks::<CACHE_RUN>().0.iter().zip(out.as_chunks_mut::<CACHE_RUN>().0);
        for (scale, (codes, out)) in scales.iter().zip(runs) {
            let scale = scale.to_f32();
            for at in 0..CACHE_RUN {
                out[at] = scale * from_byte(codes[at]);
            }
        }
    }

    /// Each lane is a key. `scales` has a row for each run, `codes` for each byte, and `out` for each column.
    pub fn dequantise_columns(scales: &[Row], codes: &[[u8; SIDE]], out: &mut [Row]) {
        let run_bytes = codes.len() / scales.len();
        for ((&scales, codes), out) in scales.iter().zip(codes.chunks(run_bytes)).zip(out.chunks_mut(CACHE_RUN)) {
            if run_bytes == CACHE_RUN {
                for (&codes, out) in codes.iter().zip(out) {
                    for lane in 0..SIDE {
                        out[lane] = scales[lane] * from_byte(codes[lane]);
                    }
                }
            } else {
                let (lows, highs) = out.split_at_mut(HALF_RUN);
                for ((&codes, lows), highs) in codes.iter().zip(lows).zip(highs) {
                    for lane in 0..SIDE {
                        lows[lane] = scales[lane] * from_nibbles(codes[lane])[0];
                    }
                    for lane in 0..SIDE {
                        highs[lane] = scales[lane] * from_nibbles(codes[lane])[1];
                    }
                }
            }
        }
    }

    /// `scales` and `out` are `[runs][SIDE rows]`, and `rows` has each row's codes.
    pub fn dequantise_rows(scales: &[Row], rows: &[&[u8]], out: &mut [Row]) {
        let has_bytes = rows[0].len() == scales.len() * CACHE_RUN;
        for (run, (scales, out)) in scales.iter().zip(out.chunks_mut(SIDE)).enumerate() {
            for ((&scale, codes), out) in scales.iter().zip(rows).zip(out) {
                if has_bytes {
                    let codes = codes.as_chunks::<CACHE_RUN>().0[run];
                    for at in 0..CACHE_RUN {
                        out[at] = scale * from_byte(codes[at]);
                    }
                } else {
                    let codes = codes.as_chunks::<HALF_RUN>().0[run];
                    for at in 0..HALF_RUN {
                        let [low, high] = from_nibbles(codes[at]);
                        (out[at], out[at + HALF_RUN]) = (scale * low, scale * high);
                    }
                }
            }
        }
    }
}
