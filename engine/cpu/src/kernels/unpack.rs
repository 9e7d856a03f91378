//! The parts of a panel's blocks, as vectors with a row in each lane.

use bytemuck::{Zeroable, pod_read_unaligned};
use pronghorn_gguf::AnyFormat;

use crate::panel::{Layout, Scales, unrolled};
use crate::simd::Simd;

/// How far ahead of the weights in use the next are asked for. A processor may drop a prefetch, and asking twice
/// measures 3 to 4% faster in decoding on an EPYC.
pub const PREFETCH_BYTES: [usize; 2] = [6144, 2048];
pub const CACHE_LINE: usize = 64;

pub const fn layout<S: Simd, const FORMAT: usize>() -> Layout {
    Layout::of(AnyFormat::ALL[FORMAT], S::LANES)
}

/// 32 columns of a panel. A weight is `factor × scale × byte − minimum × offset`.
#[derive(Clone, Copy)]
pub struct StoredRun<'a, S: Simd, const FORMAT: usize> {
    simd: S,
    stored: &'a [u8],
    pub factor: S::Floats,
    minimum: S::Floats,
}

impl<'a, S: Simd, const FORMAT: usize> StoredRun<'a, S, FORMAT> {
    const LAYOUT: Layout = layout::<S, FORMAT>();

    /// A block's factors and minimums. In a format with no offsets, the minimum takes the centre off.
    #[inline(always)]
    pub fn factors(simd: S, block: &[u8]) -> [S::Floats; 2] {
        let factor = Self::load_factors(simd, block);
        if const { Self::LAYOUT.offsets } {
            [factor, Self::load_factors(simd, &block[Self::LAYOUT.factor_bytes()..])]
        } else {
            [factor, simd.mul(factor, simd.splat(Self::LAYOUT.centre.into()))]
        }
    }

    #[inline(always)]
    fn load_factors(simd: S, stored: &[u8]) -> S::Floats {
        let stored = &stored[..const { Self::LAYOUT.factor_bytes() }];
        if const { matches!(Self::LAYOUT.scales, Scales::Floats) } {
            simd.splat(Self::LAYOUT.unit)
        } else if const { Self::LAYOUT.unit == 0.0 } {
            pod_read_unaligned(stored)
        } else {
            simd.mul(simd.load_f16(stored), simd.splat(Self::LAYOUT.unit))
        }
    }

    #[inline(always)]
    pub fn new(simd: S, block: &'a [u8], [factor, minimum]: [S::Floats; 2], index: usize) -> Self {
        let (head_bytes, run_bytes) = const { (Self::LAYOUT.head_bytes(), Self::LAYOUT.run_bytes()) };
        let stored = &block[head_bytes + index * run_bytes..][..run_bytes];
        for line in 0..const { (Self::LAYOUT.block_bytes() / Self::LAYOUT.runs).div_ceil(CACHE_LINE) } {
            for ahead in PREFETCH_BYTES {
                simd.prefetch(stored.as_ptr().wrapping_add(ahead + line * CACHE_LINE));
            }
        }
        Self { simd, stored, factor, minimum }
    }

    /// The scales of a group of columns, as i32. They are 1 unless the format's are integers.
    #[inline(always)]
    pub fn scales(self, group: usize) -> S::Ints {
        if const { !matches!(Self::LAYOUT.scales, Scales::Integers) } {
            return self.simd.splat_i32(1);
        }
        self.simd.load_i8(&self.stored[group * S::LANES..][..S::LANES])
    }

    #[inline(always)]
    fn float_scales(self, group: usize) -> S::Floats {
        if const { matches!(Self::LAYOUT.scales, Scales::Floats) } {
            return self.simd.load_f8(&self.stored[group * S::LANES..][..S::LANES]);
        }
        self.simd.to_floats(self.scales(group))
    }

    /// `factor × scale` for a group of columns.
    #[inline(always)]
    pub fn scaled_factor(self, group: usize) -> S::Floats {
        if const { matches!(Self::LAYOUT.scales, Scales::None) } {
            return self.factor;
        }
        self.simd.mul(self.factor, self.float_scales(group))
    }

    /// `minimum × offset` for a group of columns.
    #[inline(always)]
    pub fn offset(self, group: usize) -> S::Floats {
        if const { matches!(Self::LAYOUT.scales, Scales::None) } {
            return self.minimum;
        }
        let offsets = if const { Self::LAYOUT.offsets } {
            self.simd.to_floats(self.simd.load_u8(&self.stored[(Self::LAYOUT.groups + group) * S::LANES..][..S::LANES]))
        } else {
            self.float_scales(group)
        };
        self.simd.mul(self.minimum, offsets)
    }

    /// The integers plus the centre, as eight vectors.
    #[inline(always)]
    pub fn bytes(self) -> [S::Ints; 8] {
        let mut bytes = [S::Ints::zeroed(); 8];
        unrolled!(|j| { bytes[j] = self.vector(j) });
        bytes
    }

    /// Columns `4j` to `4j + 3` of those.
    #[inline(always)]
    pub fn vector(self, j: usize) -> S::Ints {
        let bits = Self::LAYOUT.bits;
        let codes = if const { matches!(Self::LAYOUT.bits, 5 | 6) } {
            let high = self.field(4 + j * (bits - 4) / 8, j * (bits - 4) % 8, bits - 4, 4);
            self.simd.xor(self.field(j / 2, j % 2 * 4, 4, 0), high)
        } else {
            self.field(j * bits / 8, j * bits % 8, bits, 0)
        };
        if const { Self::LAYOUT.levels.is_some() } {
            self.simd.look_up(const { table(Self::LAYOUT) }, codes)
        } else {
            codes
        }
    }

    /// `bits` bits from bit `from` of each byte of a stored vector, moved to bit `to`.
    #[inline(always)]
    fn field(self, vector: usize, from: usize, bits: usize, to: usize) -> S::Ints {
        let (simd, size) = (self.simd, size_of::<S::Ints>());
        let stored = pod_read_unaligned(&self.stored[const { Self::LAYOUT.small_bytes() } + vector * size..][..size]);
        let moved = if from >= to { simd.shift_right(stored, from - to) } else { simd.shift_left(stored, to - from) };
        simd.and(moved, simd.splat_i32(i32::from_ne_bytes([(((1u32 << bits) - 1) << to) as u8; 4])))
    }
}

/// Each level plus the centre.
const fn table(layout: Layout) -> [u8; 16] {
    let (mut table, mut code) = ([0; 16], 0);
    while let (Some(levels), ..16) = (layout.levels, code) {
        (table[code], code) = ((levels[code] as u8).wrapping_add(layout.centre), code + 1);
    }
    table
}
