//! Products with integers that fill a byte. They would saturate the multiply of bytes, so they go as 16 bits, and two
//! panels meet four tokens at a time to spare the loads.

use std::arch::x86_64::*;

use pronghorn_gguf::Format;

use super::{store, unpack};
use crate::panel::{Layout, ROWS, unrolled};
use crate::rounded::{TILE_TOKENS, WideRun};

/// One of something for each of the two panels.
type Both<T> = [T; 2];

#[target_feature(enable = "avx2,fma,f16c")]
pub fn multiply<const FORMAT: usize>(panels: &[u8], tile: &[WideRun], out: &mut [&mut [f32]]) {
    let (layout, tokens) = (const { Layout::of(Format::ALL[FORMAT]) }, out.len());
    let panel_bytes = layout.bytes(ROWS, 32 * tile.len() / tokens);
    if tokens == 1 {
        for (index, panel) in panels.chunks_exact(panel_bytes).enumerate() {
            store(out, index, std::iter::once(multiply_token::<FORMAT>(panel, tile)));
        }
        return;
    }
    for (index, pair) in panels.chunks(2 * panel_bytes).enumerate() {
        // A lone last panel is its own partner.
        let sums = multiply_pair::<FORMAT>([&pair[..panel_bytes], &pair[pair.len() - panel_bytes..]], tile, tokens);
        for which in 0..pair.len() / panel_bytes {
            store(out, 2 * index + which, sums.iter().map(|sums| sums[which]));
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
fn multiply_token<const FORMAT: usize>(panel: &[u8], token: &[WideRun]) -> __m256 {
    let (layout, mut sum) = (const { Layout::of(Format::ALL[FORMAT]) }, _mm256_setzero_ps());
    for (block, inputs) in panel.chunks_exact(layout.block_bytes()).zip(token.chunks_exact(layout.runs)) {
        for (index, input) in inputs.iter().enumerate() {
            let (weights, mut dot) = (Weights::unpack::<FORMAT, 1>(block, index), _mm256_setzero_si256());
            for (&integers, &pair) in weights.integers.iter().zip(&input.pairs) {
                dot = _mm256_add_epi32(dot, _mm256_madd_epi16(integers, _mm256_set1_epi32(pair)));
            }
            sum = weights.add_scaled(sum, dot, input);
        }
    }
    sum
}

#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
fn multiply_pair<const FORMAT: usize>(
    panels: Both<&[u8]>,
    tile: &[WideRun],
    tokens: usize,
) -> [Both<__m256>; TILE_TOKENS] {
    let (layout, mut sums) = (const { Layout::of(Format::ALL[FORMAT]) }, [[_mm256_setzero_ps(); 2]; TILE_TOKENS]);
    let [first, second] = panels.map(|panel| panel.chunks_exact(layout.block_bytes()));
    for ((first, second), inputs) in first.zip(second).zip(tile.chunks_exact(layout.runs * tokens)) {
        for (index, inputs) in inputs.chunks_exact(tokens).enumerate() {
            let weights = [Weights::unpack::<FORMAT, 2>(first, index), Weights::unpack::<FORMAT, 3>(second, index)];
            let ((fours, rest), (four_sums, rest_sums)) =
                (inputs.as_chunks::<4>(), sums[..tokens].as_chunks_mut::<4>());
            fours.iter().zip(four_sums).for_each(|(inputs, sums)| add_products::<4>(&weights, inputs, sums));
            match rest.len() {
                0 => {}
                1 => add_products::<1>(&weights, rest, rest_sums),
                2 => add_products::<2>(&weights, rest, rest_sums),
                _ => add_products::<3>(&weights, rest, rest_sums),
            }
        }
    }
    sums
}

#[target_feature(enable = "avx2,fma,f16c")]
#[inline(never)]
fn add_products<const TOKENS: usize>(weights: &Both<Weights>, inputs: &[WideRun], sums: &mut [Both<__m256>]) {
    let (inputs, sums, mut dots) = (&inputs[..TOKENS], &mut sums[..TOKENS], [[_mm256_setzero_si256(); 2]; TOKENS]);
    // An unknown count keeps this a loop. Unrolled, the compiler reorders the sums and runs out of registers.
    for j in 0..std::hint::black_box(8).min(8) {
        for j in [2 * j, 2 * j + 1] {
            for (dots, input) in dots.iter_mut().zip(inputs) {
                for (dot, weights) in dots.iter_mut().zip(weights) {
                    *dot = _mm256_add_epi32(
                        *dot,
                        _mm256_madd_epi16(weights.integers[j], _mm256_set1_epi32(input.pairs[j])),
                    );
                }
            }
        }
    }
    for ((sums, dots), input) in sums.iter_mut().zip(dots).zip(inputs) {
        (0..2).for_each(|which| sums[which] = weights[which].add_scaled(sums[which], dots[which], input));
    }
}

/// A run of eight rows.
struct Weights {
    /// Times 256, and in the order of a [`WideRun`].
    integers: [__m256i; 16],
    factor: __m256,
}

impl Weights {
    #[target_feature(enable = "avx2,fma,f16c")]
    #[inline]
    fn unpack<const FORMAT: usize, const CALLER: usize>(block: &[u8], index: usize) -> Self {
        let (run, mut factor) = (unpack::run::<FORMAT>(block, index), unpack::factors::<FORMAT>(block, 0));
        if const { Layout::of(Format::ALL[FORMAT]).runs > 1 } {
            factor = _mm256_mul_ps(factor, _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(unpack::small(run, 0))));
        }
        let (bytes, mut integers) = (unpack::integers::<FORMAT, CALLER>(run), [_mm256_setzero_si256(); 16]);
        unrolled!(|j| {
            integers[2 * j] = _mm256_slli_epi16::<8>(bytes[j]);
            integers[2 * j + 1] = _mm256_and_si256(bytes[j], _mm256_set1_epi16(-256));
        });
        Self { integers, factor: _mm256_mul_ps(factor, _mm256_set1_ps(1.0 / 256.0)) }
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    #[inline]
    fn add_scaled(&self, sum: __m256, dot: __m256i, input: &WideRun) -> __m256 {
        _mm256_fmadd_ps(_mm256_cvtepi32_ps(dot), _mm256_mul_ps(self.factor, _mm256_set1_ps(input.scale)), sum)
    }
}
