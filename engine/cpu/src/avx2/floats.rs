//! Products with rows of floats, as the file has them.

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned};
use pronghorn_gguf::Format;

use crate::math::total;

/// BYTES are eight weights. Four rows meet up to three tokens at a time.
#[target_feature(enable = "avx2,fma,f16c")]
pub fn multiply<const BYTES: usize, const BRAIN: bool>(
    format: Format,
    rows: &[u8],
    input: &[f32],
    out: &mut [&mut [f32]],
) {
    let columns = input.len() / out.len();
    let (row_bytes, whole) = (format.bytes(columns), columns / 8 * 8);
    for (first, rows) in (0..).step_by(4).zip(rows.chunks(4 * row_bytes)) {
        let mut repeated = rows.chunks(row_bytes).cycle();
        let rows: [&[u8]; 4] = std::array::from_fn(|_| repeated.next().unwrap_or_default());
        let mut tails = [[0.0; 8]; 4];
        tails
            .iter_mut()
            .zip(rows)
            .for_each(|(tail, row)| format.decode(&row[format.bytes(whole)..], &mut tail[..columns - whole]));
        for (tokens, out) in input.chunks(3 * columns).zip(out.chunks_mut(3)) {
            let token = |index: usize| &tokens[index.min(out.len() - 1) * columns..][..columns];
            let sums = match out.len() {
                1 => [float_dots::<BYTES, BRAIN, 1>(rows, [token(0)])[0]; 3],
                _ => float_dots::<BYTES, BRAIN, 3>(rows, [0, 1, 2].map(token)),
            };
            for ((out, sums), token) in out.iter_mut().zip(sums).zip(tokens.chunks(columns)) {
                for ((out, sum), tail) in out[first..].iter_mut().zip(sums).zip(&tails) {
                    *out = sum + tail.iter().zip(&token[whole..]).map(|(weight, x)| weight * x).sum::<f32>();
                }
            }
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
fn float_dots<const BYTES: usize, const BRAIN: bool, const TOKENS: usize>(
    rows: [&[u8]; 4],
    tokens: [&[f32]; TOKENS],
) -> [[f32; 4]; TOKENS] {
    let eights = tokens[0].len() / 8;
    let (rows, tokens) = (
        rows.map(|row| &row.as_chunks::<BYTES>().0[..eights]),
        tokens.map(|token| &token.as_chunks::<8>().0[..eights]),
    );
    let mut sums = [[_mm256_setzero_ps(); 4]; TOKENS];
    for at in 0..eights {
        for (row, stored) in rows.iter().map(|row| &row[at]).enumerate() {
            let weights = match (BYTES, BRAIN) {
                (32, _) => pod_read_unaligned(stored),
                (_, true) => cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(pod_read_unaligned(stored)))),
                _ => _mm256_cvtph_ps(pod_read_unaligned(stored)),
            };
            for (sums, token) in sums.iter_mut().zip(tokens) {
                sums[row] = _mm256_fmadd_ps(weights, cast(token[at]), sums[row]);
            }
        }
    }
    sums.map(|sums| sums.map(|sum| total(cast(sum))))
}
