//! Products with integers of under 7 bits, by the multiply of unsigned with signed bytes.

use std::arch::x86_64::*;

use pronghorn_gguf::Format;

use super::{store, unpack};
use crate::panel::{Layout, ROWS};
use crate::rounded::{Run, TILE_TOKENS};

#[target_feature(enable = "avx2,fma,f16c")]
pub fn multiply<const FORMAT: usize>(panels: &[u8], tile: &[Run], out: &mut [&mut [f32]]) {
    let (layout, tokens) = (const { Layout::of(Format::ALL[FORMAT]) }, out.len());
    for (index, panel) in panels.chunks_exact(layout.bytes(ROWS, 32 * tile.len() / tokens)).enumerate() {
        if tokens == 1 {
            store(out, index, multiply_panel::<FORMAT, 1>(panel, tile, 1).into_iter());
        } else if tokens <= 4 {
            store(out, index, multiply_panel::<FORMAT, 4>(panel, tile, tokens).into_iter());
        } else {
            store(out, index, multiply_panel::<FORMAT, TILE_TOKENS>(panel, tile, tokens).iter().copied());
        }
    }
}

/// MOST only says where the sums can be kept.
#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
fn multiply_panel<const FORMAT: usize, const MOST: usize>(panel: &[u8], tile: &[Run], tokens: usize) -> [__m256; MOST] {
    let (layout, tokens) = (const { Layout::of(Format::ALL[FORMAT]) }, if MOST == 1 { 1 } else { tokens });
    let mut sums = [_mm256_setzero_ps(); MOST];
    for (block, inputs) in panel.chunks_exact(layout.block_bytes()).zip(tile.chunks_exact(layout.runs * tokens)) {
        let factor = unpack::factors::<FORMAT>(block, 0);
        let minimum = if layout.offsets {
            unpack::factors::<FORMAT>(block, 1)
        } else {
            _mm256_mul_ps(factor, _mm256_set1_ps(layout.centre.into()))
        };
        for index in 0..layout.runs {
            let weights = Weights::unpack::<FORMAT, MOST>(unpack::run::<FORMAT>(block, index), minimum);
            for (sum, input) in sums.iter_mut().zip(&inputs[index * tokens..][..tokens]) {
                *sum = weights.add_product::<FORMAT, MOST>(*sum, input, factor);
            }
        }
    }
    sums
}

/// A run of eight rows. `scales` and `offsets` are for each group of columns.
struct Weights {
    codes: [__m256i; 8],
    /// As pairs of i16.
    scales: [__m256i; 2],
    offsets: [__m256; 2],
}

impl Weights {
    #[target_feature(enable = "avx2,fma,f16c")]
    #[inline]
    fn unpack<const FORMAT: usize, const CALLER: usize>(run: &[u8], minimum: __m256) -> Self {
        let layout = const { Layout::of(Format::ALL[FORMAT]) };
        let codes = unpack::integers::<FORMAT, CALLER>(run);
        let mut weights = Self { codes, scales: [_mm256_set1_epi16(1); 2], offsets: [minimum; 2] };
        for group in 0..if layout.runs > 1 { layout.groups } else { 0 } {
            let scales = _mm256_cvtepi8_epi32(unpack::small(run, group));
            weights.scales[group] = _mm256_shufflehi_epi16::<0xa0>(_mm256_shufflelo_epi16::<0xa0>(scales));
            let offsets =
                if layout.offsets { _mm256_cvtepu8_epi32(unpack::small(run, layout.groups + group)) } else { scales };
            weights.offsets[group] = _mm256_mul_ps(minimum, _mm256_cvtepi32_ps(offsets));
        }
        weights
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    #[inline]
    fn add_product<const FORMAT: usize, const CALLER: usize>(
        &self,
        sum: __m256,
        input: &Run,
        factor: __m256,
    ) -> __m256 {
        let layout = const { Layout::of(Format::ALL[FORMAT]) };
        let together = const { vectors_in_16_bits(Layout::of(Format::ALL[FORMAT])) };
        let (mut dots, mut short) = (_mm256_setzero_si256(), _mm256_setzero_si256());
        for j in 0..8 {
            short = _mm256_add_epi16(short, _mm256_maddubs_epi16(self.codes[j], _mm256_set1_epi32(input.quads[j])));
            if (j + 1) % together == 0 {
                dots = _mm256_add_epi32(dots, _mm256_madd_epi16(short, self.scales[j * layout.groups / 8]));
                short = _mm256_setzero_si256();
            }
        }
        let less = |sum, group: usize, x| _mm256_fnmadd_ps(self.offsets[group], _mm256_set1_ps(x), sum);
        let sum = match layout.groups {
            1 => less(sum, 0, input.sum),
            _ => less(less(sum, 0, input.half_sums[0]), 1, input.half_sums[1]),
        };
        _mm256_fmadd_ps(_mm256_cvtepi32_ps(dots), _mm256_mul_ps(factor, _mm256_set1_ps(input.scale)), sum)
    }
}

/// How many vectors' products can be added up with no overflow.
const fn vectors_in_16_bits(layout: Layout) -> usize {
    let largest = match layout.levels {
        _ if layout.wide => 1,
        Some(_) => 2 * layout.centre as usize,
        None => (1 << layout.bits) - 1,
    };
    let (fitting, in_a_group) = (1 << (i16::MAX as usize / (2 * 127 * largest)).ilog2(), 8 / layout.groups);
    if fitting < in_a_group { fitting } else { in_a_group }
}
