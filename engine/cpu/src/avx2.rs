//! The matrix kernels for AVX2. A run of a panel is unpacked into registers once, and then meets a tile of tokens.

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned};
use pronghorn_gguf::Format;

use crate::math::total;
use crate::panel::{Layout, ROWS, by_format, unrolled};
use crate::rounded::{Run, TILE_TOKENS};

/// How far ahead of the weights in use the next are asked for.
const PREFETCH_BYTES: usize = 2048;

/// Proof that the CPU has the features that the kernels are built for.
#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    #[inline]
    pub fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }

    /// Each of `out` is one token's results for these panels' rows.
    pub fn multiply_panels(self, format: Format, panels: &[u8], tile: &[Run], out: &mut [&mut [f32]]) {
        // SAFETY: `self` shows that the CPU has the features.
        unsafe { by_format!(format, multiply_panels(panels, tile, out)) }
    }

    /// For rows of floats as the file has them, and `[tokens][columns]` of input.
    pub fn multiply_floats(self, format: Format, rows: &[u8], input: &[f32], out: &mut [&mut [f32]]) {
        // SAFETY: `self` shows that the CPU has the features.
        unsafe {
            match format {
                Format::F16 => multiply_floats::<16, false>(format, rows, input, out),
                Format::BF16 => multiply_floats::<16, true>(format, rows, input, out),
                _ => multiply_floats::<32, false>(format, rows, input, out),
            }
        }
    }

    /// Whole eights of f16.
    pub fn widen(self, halves: &[u16], out: &mut [f32]) {
        #[target_feature(enable = "avx2,f16c")]
        fn widen(halves: &[[u16; 8]], out: &mut [[f32; 8]]) {
            out.iter_mut().zip(halves).for_each(|(out, halves)| *out = cast(_mm256_cvtph_ps(cast(*halves))));
        }
        // SAFETY: `self` shows that the CPU has the features.
        unsafe { widen(halves.as_chunks().0, out.as_chunks_mut().0) }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn multiply_panels<const FORMAT: usize>(panels: &[u8], tile: &[Run], out: &mut [&mut [f32]]) {
    let (layout, tokens) = (const { Layout::of(Format::ALL[FORMAT]) }, out.len());
    for (index, panel) in panels.chunks_exact(layout.bytes(ROWS, 32 * tile.len() / tokens)).enumerate() {
        let mut store = |sums: &[__m256]| {
            for (out, &sums) in out.iter_mut().zip(sums) {
                match out[index * ROWS..].first_chunk_mut::<ROWS>() {
                    Some(out) => *out = cast(sums),
                    None => out[index * ROWS..]
                        .iter_mut()
                        .zip(cast::<_, [f32; ROWS]>(sums))
                        .for_each(|(out, sum)| *out = sum),
                }
            }
        };
        if tokens == 1 {
            store(&multiply_panel::<FORMAT, 1>(panel, tile, 1));
        } else if tokens <= 4 {
            store(&multiply_panel::<FORMAT, 4>(panel, tile, tokens));
        } else {
            store(&multiply_panel::<FORMAT, TILE_TOKENS>(panel, tile, tokens));
        }
    }
}

/// A token's arithmetic is the same for every MOST, which only says where the sums can be kept.
#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
fn multiply_panel<const FORMAT: usize, const MOST: usize>(panel: &[u8], tile: &[Run], tokens: usize) -> [__m256; MOST] {
    let (layout, tokens) = (const { Layout::of(Format::ALL[FORMAT]) }, if MOST == 1 { 1 } else { tokens });
    let mut sums = [_mm256_setzero_ps(); MOST];
    for (block, inputs) in panel.chunks_exact(layout.block_bytes()).zip(tile.chunks_exact(layout.runs * tokens)) {
        let factors = |at: usize| match layout.unit {
            0.0 => pod_read_unaligned(&block[at..][..32]),
            unit => _mm256_mul_ps(_mm256_cvtph_ps(pod_read_unaligned(&block[at..][..16])), _mm256_set1_ps(unit)),
        };
        let factor = factors(0);
        let minimum = if layout.offsets {
            factors(layout.factor_bytes())
        } else {
            _mm256_mul_ps(factor, _mm256_set1_ps(layout.centre.into()))
        };
        for index in 0..layout.runs {
            let run = &block[layout.head_bytes() + index * layout.run_bytes()..][..layout.run_bytes()];
            for line in (0..layout.run_bytes()).step_by(64) {
                _mm_prefetch::<_MM_HINT_T0>(run.as_ptr().wrapping_add(PREFETCH_BYTES + line).cast());
            }
            let weights = Weights::unpack::<FORMAT, MOST>(run, minimum);
            for (sum, input) in sums.iter_mut().zip(&inputs[index * tokens..][..tokens]) {
                *sum = _mm256_add_ps(*sum, weights.times::<FORMAT, MOST>(input, factor));
            }
        }
    }
    sums
}

/// A run of eight rows. `scales` and `offsets` are for each group of columns.
struct Weights {
    codes: [__m256i; 8],
    /// The high nibbles of codes that fill a byte, which would saturate the multiply if they were whole.
    high: [__m256i; 8],
    /// As pairs of i16.
    scales: [__m256i; 2],
    offsets: [__m256; 2],
}

// Each CALLER has its own copy of these, which the compiler then always inlines.
impl Weights {
    #[target_feature(enable = "avx2,fma,f16c")]
    #[inline]
    fn unpack<const FORMAT: usize, const CALLER: usize>(run: &[u8], minimum: __m256) -> Self {
        let layout = const { Layout::of(Format::ALL[FORMAT]) };
        let mut weights = Self {
            codes: [_mm256_setzero_si256(); 8],
            high: [_mm256_setzero_si256(); 8],
            scales: [_mm256_set1_epi16(1); 2],
            offsets: [minimum; 2],
        };
        let small = |index: usize| _mm_cvtsi64_si128(pod_read_unaligned(&run[ROWS * index..][..ROWS]));
        for group in 0..if layout.runs > 1 { layout.groups } else { 0 } {
            let scales = _mm256_cvtepi8_epi32(small(group));
            weights.scales[group] = _mm256_shufflehi_epi16::<0xa0>(_mm256_shufflelo_epi16::<0xa0>(scales));
            let offsets = if layout.offsets { _mm256_cvtepu8_epi32(small(layout.groups + group)) } else { scales };
            weights.offsets[group] = _mm256_mul_ps(minimum, _mm256_cvtepi32_ps(offsets));
        }
        let codes = &run[layout.small_bytes()..][..32 * layout.bits];
        // `bits` bits from bit `from` of a stored vector's bytes, moved to bit `to`.
        let field = |vector: usize, from: usize, bits: usize, to: usize| {
            let stored: __m256i = pod_read_unaligned(&codes[32 * vector..][..32]);
            let by = _mm_cvtsi32_si128(from.abs_diff(to) as i32);
            let moved = if from >= to { _mm256_srl_epi16(stored, by) } else { _mm256_sll_epi16(stored, by) };
            _mm256_and_si256(moved, _mm256_set1_epi8((((1 << bits) - 1) << to) as i8))
        };
        unrolled!(|j| {
            let (low_bits, high_bits) = (layout.bits.min(4), layout.bits.saturating_sub(4));
            let code = match layout.bits {
                8 => field(j, 0, 4, 0),
                5 | 6 => _mm256_or_si256(
                    field(j / 2, j % 2 * 4, 4, 0),
                    field(4 + j * high_bits / 8, j * high_bits % 8, high_bits, 4),
                ),
                _ => field(j * low_bits / 8, j * low_bits % 8, low_bits, 0),
            };
            let look_up = |table: [u8; 16]| _mm256_shuffle_epi8(cast([table; 2]), code);
            (weights.codes[j], weights.high[j]) = match (layout.levels.is_some(), layout.is_wide()) {
                (false, wide) => (code, if wide { field(j, 4, 4, 0) } else { code }),
                (true, false) => (look_up(const { Layout::of(Format::ALL[FORMAT]).table(0, 255) }), code),
                (true, true) => (
                    look_up(const { Layout::of(Format::ALL[FORMAT]).table(0, 15) }),
                    look_up(const { Layout::of(Format::ALL[FORMAT]).table(4, 15) }),
                ),
            };
        });
        weights
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    #[inline]
    fn times<const FORMAT: usize, const CALLER: usize>(&self, input: &Run, factor: __m256) -> __m256 {
        let layout = const { Layout::of(Format::ALL[FORMAT]) };
        // As many vectors are added up in 16 bits as cannot overflow.
        let together = const { Layout::of(Format::ALL[FORMAT]).vectors_in_16_bits() };
        let (mut dots, mut low, mut high) = (_mm256_setzero_si256(), _mm256_setzero_si256(), _mm256_setzero_si256());
        for j in 0..8 {
            let x = _mm256_set1_epi32(input.quads[j]);
            low = _mm256_add_epi16(low, _mm256_maddubs_epi16(self.codes[j], x));
            if layout.is_wide() {
                high = _mm256_add_epi16(high, _mm256_maddubs_epi16(self.high[j], x));
            }
            if (j + 1) % together == 0 {
                let scales = self.scales[j * layout.groups / 8];
                dots = _mm256_add_epi32(dots, _mm256_madd_epi16(low, scales));
                if layout.is_wide() {
                    dots = _mm256_add_epi32(dots, _mm256_madd_epi16(high, _mm256_slli_epi16::<4>(scales)));
                }
                (low, high) = (_mm256_setzero_si256(), _mm256_setzero_si256());
            }
        }
        let scaled = _mm256_mul_ps(_mm256_cvtepi32_ps(dots), _mm256_mul_ps(factor, _mm256_set1_ps(input.scale)));
        let less = |sum, group: usize, x| _mm256_fnmadd_ps(self.offsets[group], _mm256_set1_ps(x), sum);
        if layout.groups == 1 {
            less(scaled, 0, input.sum)
        } else {
            less(less(scaled, 0, input.half_sums[0]), 1, input.half_sums[1])
        }
    }
}

impl Layout {
    const fn is_wide(&self) -> bool {
        self.centre == 128
    }

    /// Some bits of each level plus the centre.
    const fn table(&self, shift: u32, mask: u8) -> [u8; 16] {
        let (mut table, mut code) = ([0; 16], 0);
        while let (Some(levels), ..16) = (self.levels, code) {
            (table[code], code) = (((levels[code] as u8).wrapping_add(self.centre) >> shift) & mask, code + 1);
        }
        table
    }

    const fn vectors_in_16_bits(&self) -> usize {
        let largest = match self.levels {
            _ if self.is_wide() => 15,
            Some(_) => 2 * self.centre as usize,
            None => (1 << self.bits) - 1,
        };
        let (fitting, in_a_group) = (1 << (i16::MAX as usize / (2 * 127 * largest)).ilog2(), 8 / self.groups);
        if fitting < in_a_group { fitting } else { in_a_group }
    }
}

/// BYTES are eight weights. Four rows meet up to three tokens at a time.
#[target_feature(enable = "avx2,fma,f16c")]
fn multiply_floats<const BYTES: usize, const BRAIN: bool>(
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
