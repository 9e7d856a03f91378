//! The matrix kernel for AVX2. A row of weights is unpacked once, and then meets the tokens four at a time.

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned};
use pronghorn_gguf::{Format, Unpacked};

use crate::math::dot;
use crate::matmul::{Kernel, Rounded};

pub fn kernel() -> Option<Kernel> {
    let present =
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
    // SAFETY: the function is handed out only if the CPU has the features that it is built for.
    present.then_some(|format, weights, columns, input, rounded, out| unsafe {
        multiply(format, weights, columns, input, rounded, out)
    })
}

#[target_feature(enable = "avx2,fma,f16c")]
fn multiply(format: Format, weights: &[u8], columns: usize, input: &[f32], rounded: &Rounded, out: &mut [f32]) {
    let (mut floats, mut unpacked) = (vec![0.0; if format.is_float() { columns } else { 0 }], Unpacked::default());
    for (row, out) in weights.chunks(format.bytes(columns)).zip(out.chunks_mut(input.len() / columns)) {
        if format.is_float() {
            widen(format, row, &mut floats);
            out.iter_mut().zip(input.chunks(columns)).for_each(|(out, token)| *out = float_dot(&floats, token));
            continue;
        }
        format.unpack(row, &mut unpacked);
        let (fours, rest) = out.as_chunks_mut::<4>();
        for (index, four) in fours.iter_mut().enumerate() {
            *four = integer_dots(&unpacked, rounded, 4 * index);
        }
        for (token, one) in (4 * fours.len()..).zip(rest) {
            [*one] = integer_dots(&unpacked, rounded, token);
        }
        if format.has_offset() {
            let sums = rounded.sums.chunks(unpacked.offsets.len());
            out.iter_mut().zip(sums).for_each(|(out, sums)| *out -= dot(&unpacked.offsets, sums));
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn widen(format: Format, row: &[u8], out: &mut [f32]) {
    let mut done = 0;
    if format == Format::F16 {
        for (halves, floats) in row.chunks_exact(16).zip(out.as_chunks_mut::<8>().0) {
            *floats = cast(_mm256_cvtph_ps(pod_read_unaligned(halves)));
            done += 8;
        }
    }
    format.decode(&row[format.bytes(done)..], &mut out[done..]);
}

#[target_feature(enable = "avx2,fma,f16c")]
fn float_dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<32>(), b.as_chunks::<32>());
    let mut sums = [_mm256_setzero_ps(); 4];
    for (a, b) in a.iter().zip(b) {
        let (a, b): ([__m256; 4], [__m256; 4]) = (cast(*a), cast(*b));
        (0..4).for_each(|part| sums[part] = _mm256_fmadd_ps(a[part], b[part], sums[part]));
    }
    total(_mm256_add_ps(_mm256_add_ps(sums[0], sums[1]), _mm256_add_ps(sums[2], sums[3]))) + dot(a_rest, b_rest)
}

#[target_feature(enable = "avx2,fma,f16c")]
fn integer_dots<const TOKENS: usize>(row: &Unpacked, input: &Rounded, first: usize) -> [f32; TOKENS] {
    let weights = row.integers.as_chunks::<32>().0;
    let runs = weights.len();
    let scales = &row.scales.as_chunks::<2>().0[..runs];
    let tokens: [_; TOKENS] = std::array::from_fn(|token| {
        let start = (first + token) * runs;
        (&input.integers.as_chunks::<32>().0[start..][..runs], &input.scales[start..][..runs])
    });
    let mut sums = [_mm256_setzero_ps(); TOKENS];
    for run in 0..runs {
        // The multiply takes one side unsigned, so the weights' signs move to the activations.
        let signed: __m256i = cast(weights[run]);
        let magnitudes = _mm256_abs_epi8(signed);
        let scale = _mm256_set_m128(_mm_set1_ps(scales[run][1]), _mm_set1_ps(scales[run][0]));
        for (sum, (integers, token_scales)) in sums.iter_mut().zip(tokens) {
            let pairs = _mm256_maddubs_epi16(magnitudes, _mm256_sign_epi8(cast(integers[run]), signed));
            let fours = _mm256_cvtepi32_ps(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
            *sum = _mm256_fmadd_ps(fours, _mm256_mul_ps(scale, _mm256_set1_ps(token_scales[run])), *sum);
        }
    }
    sums.map(total)
}

#[inline(always)]
fn total(lanes: __m256) -> f32 {
    let [a, b, c, d, e, f, g, h]: [f32; 8] = cast(lanes);
    ((a + e) + (c + g)) + ((b + f) + (d + h))
}
