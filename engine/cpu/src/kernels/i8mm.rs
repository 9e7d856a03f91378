//! Products in every format by Arm's matrix multiply, which takes eight columns of two tokens and of two rows.
//! Its integers are exact and are scaled as the dot product's are, so the two kernels give the same bits.

use std::arch::aarch64::int32x4_t;

use bytemuck::cast;

use super::dot::{Dot, Weights};
use super::panels::Kernel;
use super::unpack::{StoredRun, layout};
use crate::rounded::Run;
use crate::simd::arm::{ByteMatrix, I8mm, Neon};
use crate::simd::{Floats, Simd, Twice};

/// Eight rows.
type Rows = Twice<Neon>;

#[derive(Clone, Copy)]
pub struct Matrices(pub I8mm);

impl Kernel for Matrices {
    type Simd = Rows;
    type Input = Run;
    /// `bytes[2k + pair][half]` has columns `8k` to `8k + 7` of row `4 × half + 2 × pair`, and then of the next row.
    type Weights = Weights<Rows>;
    const TOKENS: usize = 2;

    #[inline(always)]
    fn simd(self) -> Rows {
        Twice(self.0.neon())
    }

    #[inline(always)]
    fn unpack<const FORMAT: usize>(self, run: StoredRun<Rows, FORMAT>) -> Self::Weights {
        let mut weights = Dot(self.simd()).unpack(run);
        for [first, second] in weights.bytes.as_chunks_mut::<2>().0 {
            for half in 0..2 {
                [first[half], second[half]] = self.0.zip_lanes(first[half], second[half]);
            }
        }
        weights
    }

    /// A lone token is its own partner.
    #[inline(always)]
    fn add_products<const FORMAT: usize, const TOKENS: usize>(
        self,
        weights: &Self::Weights,
        inputs: &[Run; TOKENS],
        sums: &mut [Floats<Rows>; TOKENS],
    ) {
        let (i8mm, groups) = (self.0, const { layout::<Rows, FORMAT>().groups });
        let [first, second]: [[int32x4_t; 2]; 2] = cast([inputs[0].quads, inputs[TOKENS - 1].quads]);
        let eights: [int32x4_t; 4] = cast([i8mm.zip_halves(first[0], second[0]), i8mm.zip_halves(first[1], second[1])]);
        for group in 0..groups {
            let mut dots = [self.simd().splat_i32(0); 2];
            for half in 0..2 {
                let mut pairs = [i8mm.neon().splat_i32(0); 2];
                for k in group * 4 / groups..(group + 1) * 4 / groups {
                    pairs[0] = i8mm.add_products(pairs[0], eights[k], weights.bytes[2 * k][half]);
                    pairs[1] = i8mm.add_products(pairs[1], eights[k], weights.bytes[2 * k + 1][half]);
                }
                [dots[0][half], dots[1][half]] = i8mm.zip_halves(pairs[0], pairs[1]);
            }
            for token in 0..TOKENS {
                weights.add_scaled::<FORMAT>(self.simd(), group, dots[token], &inputs[token], &mut sums[token]);
            }
        }
    }
}
