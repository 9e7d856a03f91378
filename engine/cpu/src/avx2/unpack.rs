//! The parts of a panel's blocks, as vectors. Each CALLER has its own copy, which the compiler then always inlines.

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned};
use pronghorn_gguf::Format;

use crate::panel::{Layout, ROWS, unrolled};

/// How far ahead of the weights in use the next are asked for.
const PREFETCH_BYTES: usize = 2048;

/// The rows' factors, or with `which` at 1 their minimums.
#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
pub fn factors<const FORMAT: usize>(block: &[u8], which: usize) -> __m256 {
    let layout = const { Layout::of(Format::ALL[FORMAT]) };
    let stored = &block[which * layout.factor_bytes()..];
    match layout.unit {
        0.0 => pod_read_unaligned(&stored[..32]),
        unit => _mm256_mul_ps(_mm256_cvtph_ps(pod_read_unaligned(&stored[..16])), _mm256_set1_ps(unit)),
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
pub fn run<const FORMAT: usize>(block: &[u8], index: usize) -> &[u8] {
    let layout = const { Layout::of(Format::ALL[FORMAT]) };
    let run = &block[layout.head_bytes() + index * layout.run_bytes()..][..layout.run_bytes()];
    for line in (0..layout.run_bytes()).step_by(64) {
        _mm_prefetch::<_MM_HINT_T0>(run.as_ptr().wrapping_add(PREFETCH_BYTES + line).cast());
    }
    run
}

/// One of a run's small scales or offsets, for each row.
#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
pub fn small(run: &[u8], index: usize) -> __m128i {
    _mm_cvtsi64_si128(pod_read_unaligned(&run[ROWS * index..][..ROWS]))
}

/// A run's integers plus the centre, a byte each.
#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
pub fn integers<const FORMAT: usize, const CALLER: usize>(run: &[u8]) -> [__m256i; 8] {
    let layout = const { Layout::of(Format::ALL[FORMAT]) };
    let codes = &run[layout.small_bytes()..][..32 * layout.bits];
    // `bits` bits from bit `from` of a stored vector's bytes, moved to bit `to`.
    let field = |vector: usize, from: usize, bits: usize, to: usize| {
        let stored: __m256i = pod_read_unaligned(&codes[32 * vector..][..32]);
        let by = _mm_cvtsi32_si128(from.abs_diff(to) as i32);
        let moved = if from >= to { _mm256_srl_epi16(stored, by) } else { _mm256_sll_epi16(stored, by) };
        _mm256_and_si256(moved, _mm256_set1_epi8((((1 << bits) - 1) << to) as i8))
    };
    let mut integers = [_mm256_setzero_si256(); 8];
    unrolled!(|j| {
        let code = match layout.bits {
            bits @ (5 | 6) => _mm256_or_si256(
                field(j / 2, j % 2 * 4, 4, 0),
                field(4 + j * (bits - 4) / 8, j * (bits - 4) % 8, bits - 4, 4),
            ),
            bits => field(j * bits / 8, j * bits % 8, bits, 0),
        };
        integers[j] = match layout.levels {
            Some(_) => _mm256_shuffle_epi8(cast(const { [table(Layout::of(Format::ALL[FORMAT])); 2] }), code),
            None => code,
        };
    });
    integers
}

/// Each level plus the centre.
const fn table(layout: Layout) -> [u8; 16] {
    let (mut table, mut code) = ([0; 16], 0);
    while let (Some(levels), ..16) = (layout.levels, code) {
        (table[code], code) = ((levels[code] as u8).wrapping_add(layout.centre), code + 1);
    }
    table
}
